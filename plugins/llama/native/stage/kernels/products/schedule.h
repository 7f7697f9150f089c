// Which thread does which task. Cores differ in speed and experts in cost, so a thread asks for a
// stretch of tasks whenever it needs one, and stretches shrink toward the end.
#pragma once

#include <algorithm>

#include "ggml-cpu-kernels.h"

namespace stagemesh::kernels {

class Schedule {
  public:
    static constexpr int done = -1;

    // The team must meet at a barrier before it takes a second task.
    Schedule(int tasks, const ggml_cpu_team & team) :
        team(team), tasks(tasks), next(team.ith * stretch(0)), end(next + stretch(0)) {
        if (team.ith == 0) {
            team.chunk_set(team.pool, team.nth * stretch(0));
        }
    }

    int take() {
        if (next == end && next < tasks) {
            const int length = stretch(std::max(end, team.nth * stretch(0)));
            next = team.chunk_add(team.pool, length);
            end = next + length;
        }
        return next < tasks ? next++ : done;
    }

  private:
    int stretch(int from) const { return std::max(1, (tasks - from) / (3 * team.nth)); }

    const ggml_cpu_team & team;
    const int tasks;
    int next, end;
};

}  // namespace stagemesh::kernels
