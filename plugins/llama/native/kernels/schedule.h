// Which thread multiplies which panel. Cores differ in speed, so each owns three quarters of an even
// share, and the rest go one at a time to whichever asks first.
#pragma once

#include <utility>

#include "ggml-cpu-kernels.h"

namespace stagemesh::kernels {

class Schedule {
  public:
    static constexpr int64_t done = -1;

    // The team must meet at a barrier before it takes any.
    Schedule(int64_t panels, const ggml_cpu_team & team) :
        team(team), owned(panels * 3 / 4 / team.nth), shared(panels - owned * team.nth) {
        if (team.ith == 0) {
            team.chunk_set(team.pool, 0);
        }
    }

    // This thread's next panel. After `done`, it starts on the next pass over the matrix.
    int64_t take() {
        if (taken < owned) {
            return team.ith * owned + taken++;
        }
        if (ticket < 0) {
            ticket = team.chunk_add(team.pool, 1);
        }
        // Tickets are numbered on through the passes, so none needs a barrier.
        if (ticket >= (pass + 1) * shared) {
            pass++;
            taken = 0;
            return done;
        }
        return team.nth * owned + std::exchange(ticket, -1) - pass * shared;
    }

  private:
    const ggml_cpu_team & team;
    const int64_t owned, shared;
    int64_t taken = 0, pass = 0, ticket = -1;
};

}  // namespace stagemesh::kernels
