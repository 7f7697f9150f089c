#include "constraint.h"

#include "sampling.h"
#include "support.h"

namespace stagemesh {

std::string write_constraint(const common_chat_params & chat) {
    if (chat.grammar.empty()) {
        return "";
    }
    json triggers = json::array();
    for (const auto & trigger : chat.grammar_triggers) {
        triggers.push_back({ trigger.type, trigger.value, trigger.token });
    }
    return json{
        { "grammar", chat.grammar },
        { "lazy", chat.grammar_lazy },
        { "triggers", triggers },
        { "preserved", chat.preserved_tokens },
        { "opening", chat.generation_prompt },
        { "thinking_start", chat.thinking_start_tag },
        { "thinking_ends", chat.thinking_end_tags },
    }.dump();
}

void apply_constraint(const std::string & constraint, const llama_vocab * vocab, common_params_sampling & sampling) {
    if (constraint.empty()) {
        return;
    }
    const json given = json::parse(constraint);
    sampling.grammar = { COMMON_GRAMMAR_TYPE_TOOL_CALLS, given.at("grammar").get<std::string>() };
    sampling.grammar_lazy = given.at("lazy");
    sampling.generation_prompt = given.at("opening");

    std::vector<common_grammar_trigger> triggers;
    for (const auto & trigger : given.at("triggers")) {
        triggers.push_back({ trigger.at(0), trigger.at(1), trigger.at(2) });
    }
    common_sampling_add_preserved_tokens(sampling, vocab, given.at("preserved").get<std::vector<std::string>>());
    common_sampling_add_grammar_triggers(sampling, vocab, std::move(triggers));

    // With these, a call that the model only mentions while it thinks does not trigger the grammar.
    sampling.reasoning_budget_start = common_tokenize(vocab, given.at("thinking_start").get<std::string>(), false, true);
    for (const auto & tag : given.at("thinking_ends")) {
        sampling.reasoning_budget_end.push_back(common_tokenize(vocab, tag.get<std::string>(), false, true));
    }
}

}  // namespace stagemesh
