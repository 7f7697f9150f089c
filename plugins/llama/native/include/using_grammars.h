// Grammars outside a stage, to try them before a stage has to. The name sorts after tokenizer.h.
#pragma once

typedef struct sm_constraint sm_constraint;

// The file of llguidance's library. Call it once, before a grammar is used.
void sm_locate_llguidance(const char * path);

// Takes a Constraint of stagemesh_llama/grammar/constraint.py. The tokenizer must outlive the result.
sm_constraint * sm_constraint_open(const sm_tokenizer * tokenizer, const char * constraint, int32_t reasoning_budget);
void            sm_constraint_free(sm_constraint * constraint);

// See grammar/constraint.h. What is allowed is 1, what is not 2, and a failure 0.
int  sm_constraint_allows(const sm_constraint * constraint, int32_t token);
bool sm_constraint_mask(sm_constraint * constraint, float * logits);
bool sm_constraint_accept(sm_constraint * constraint, int32_t token);
bool sm_constraint_rehearse(sm_constraint * constraint);

// JSON: the token ids.
const char * sm_constraint_forced(sm_constraint * constraint);
