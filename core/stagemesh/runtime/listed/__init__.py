"""Meshes that are listed for strangers: publishing one, and finding and joining one."""
