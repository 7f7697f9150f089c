from stagemesh.cli.main import main

main()
