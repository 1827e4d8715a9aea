#include "passes/loops/loops.h"

namespace steppe {

std::unique_ptr<Graph> fuse_loops(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply([&](Value value) {
    // A partial graph may end inside a loop.
    if (!value->is<prim::Loop>() || graph.is_partial) return Value();
    const auto loop = CountedLoop::find(rewriter, value);
    if (loop && !split_loop(rewriter, *loop)) flatten_loop(rewriter, *loop);
    rewriter.builder().set_sources(value->sources);
    return Value();
  });
}

}  // namespace steppe
