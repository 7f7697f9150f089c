#include "grammar/constraint.h"
#include "tokenizer.h"

extern "C" {
#include "include/tokenizer.h"
#include "include/using_grammars.h"
}

using namespace stagemesh;

struct sm_constraint : Constraint {
    using Constraint::Constraint;
};

void sm_locate_llguidance(const char * path) {
    locate_llguidance(path);
}

sm_constraint * sm_constraint_open(const sm_tokenizer * tokenizer, const char * constraint, int32_t reasoning_budget) {
    return guarded([&] { return new sm_constraint(tokenizer->alphabet(), json::parse(constraint), reasoning_budget); });
}

void sm_constraint_free(sm_constraint * constraint) {
    delete constraint;
}

int sm_constraint_allows(const sm_constraint * constraint, int32_t token) {
    return guarded([&] { return constraint->allows(token) ? 1 : 2; });
}

bool sm_constraint_mask(sm_constraint * constraint, float * logits) {
    return guarded([&] { return constraint->mask(logits), true; });
}

bool sm_constraint_accept(sm_constraint * constraint, int32_t token) {
    return guarded([&] { return constraint->accept(token), true; });
}

bool sm_constraint_rehearse(sm_constraint * constraint) {
    return guarded([&] { return constraint->rehearse(), true; });
}

const char * sm_constraint_forced(sm_constraint * constraint) {
    return guarded([&] { return reply_json(constraint->forced()); });
}
