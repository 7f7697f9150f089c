#include "format.h"

#include "chat-peg-parser.h"
#include "json-schema-to-grammar.h"

#include <regex>

namespace stagemesh {

using Paths = std::map<const common_chat_schema *, json>;

// An outline has only these kinds of branch. See Path in stagemesh_llama/grammar/outline.py.
static void find_paths(const common_chat_schema & node, const json & path, Paths & paths) {
    paths[&node]     = path;
    const auto enter = [&](const common_chat_schema & child, const json & step) {
        json longer = path;
        longer.push_back(step);
        find_paths(child, longer, paths);
    };
    if (node.kind() == common_chat_schema::KIND_OBJECT) {
        for (const auto & property : node.as<common_chat_schema_object>().properties) {
            enter(*property.schema, property.name);
        }
    } else if (node.kind() == common_chat_schema::KIND_ANY_OF) {
        const auto & options = node.as<common_chat_schema_any_of>().children;
        for (size_t index = 0; index < options.size(); index++) {
            enter(*options[index], index);
        }
    } else if (node.kind() == common_chat_schema::KIND_ARRAY) {
        enter(*node.as<common_chat_schema_array>().items, -1);
    }
}

static bool is_answer(const common_peg_schema_parser & schema) {
    return schema.name.rfind("response-format", 0) == 0;
}

// llama.cpp names a tool's parsers after its number.
static json tool_of(const common_peg_schema_parser & schema) {
    static const std::regex number("-([0-9]+)");
    std::smatch             found;
    if (!is_answer(schema) && !std::regex_search(schema.name, found, number)) {
        throw std::runtime_error("the schema " + schema.name + " belongs to no tool");
    }
    return is_answer(schema) ? json() : json(std::stoi(found[1]));
}

json describe_format(common_peg_arena parser, bool lazy) {
    std::map<std::string, json>                  holes;
    Paths                                        paths;
    std::vector<common_chat_schema_document_ptr> documents;  // which own the keys of `paths`
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        if (const auto * schema = std::get_if<common_peg_schema_parser>(&parser.get(id))) {
            if (!paths.count(schema->doc->root.get())) {
                find_paths(*documents.emplace_back(schema->doc)->root, json::array(), paths);
            }
            const std::string name = "hole-" + std::to_string(id);
            holes[name]            = json::array({ tool_of(*schema), paths.at(schema->node) });
            parser.get(id)         = common_peg_gbnf_parser{ schema->child, name };
        }
    }
    std::map<std::string, std::string> rules = { { "space", R"(| " " | "\n"{1,2} [ \t]{0,20})" } };
    common_grammar_builder             builder;
    builder.add_rule = [&](const std::string & name, const std::string & body) {
        rules[name] = body;
        return name;
    };
    parser.build_grammar(builder, lazy);
    return { { "rules", rules }, { "holes", holes } };
}

bool holds_an_answer(const common_peg_arena & parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        if (const auto * schema = std::get_if<common_peg_schema_parser>(&parser.get(id)); schema && is_answer(*schema)) {
            return true;
        }
    }
    return false;
}

void drop_content(common_peg_arena & parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto * tagged = std::get_if<common_peg_tag_parser>(&parser.get(id));
        if (tagged && tagged->tag == common_chat_peg_builder::CONTENT) {
            parser.get(id) = common_peg_space_parser{};
        }
    }
}

}  // namespace stagemesh
