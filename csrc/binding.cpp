// ngu._queue: PromptQueue for Python. Adds only what concerns the interpreter: the GIL, signals
// and exceptions.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <limits>

#include "prompt_queue.h"

namespace py = pybind11;
using ngu::PromptQueue;
using ngu::Request;

namespace {

// Python runs signal handlers only under the GIL, so a blocked call takes it back this often.
constexpr double kSignalCheckS = 0.05;

struct QueueClosed : std::runtime_error {
  QueueClosed() : std::runtime_error("the prompt queue is closed") {}
};

// Runs `attempt()`, and if that fails `wait(deadline)` until it succeeds or the time is up.
// The attempt keeps the GIL: giving it up costs far more than the operation.
template <typename Attempt, typename Wait>
auto block(const PromptQueue& queue, std::optional<double> timeout_s, Attempt attempt, Wait wait) {
  double left_s = timeout_s.value_or(std::numeric_limits<double>::infinity());
  if (left_s == 0) return attempt();
  if (!(left_s > 0)) throw py::value_error("timeout_s must be None or at least 0");
  if (queue.closed()) throw QueueClosed();
  auto result = attempt();
  if (result) return result;

  const double end_s = ngu::monotonic_s() + left_s;
  for (; left_s > 0; left_s = end_s - ngu::monotonic_s()) {
    const std::chrono::duration<double> slice(std::min(left_s, kSignalCheckS));
    // Not gil_scoped_release: Python ends a daemon thread at exit by unwinding it from where it
    // retakes the GIL, and unwinding out of a destructor aborts the process.
    PyThreadState* const thread = PyEval_SaveThread();
    result = wait(std::chrono::steady_clock::now() +
                  std::chrono::ceil<ngu::Deadline::duration>(slice));
    PyEval_RestoreThread(thread);
    if (result) break;
    if (queue.closed()) throw QueueClosed();
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
  return result;
}

bool put(PromptQueue& queue, std::int64_t chain, std::int64_t round, std::int64_t version,
         std::optional<double> timeout_s) {
  return block(
      queue, timeout_s, [&] { return queue.try_put(chain, round, version); },
      [&](ngu::Deadline deadline) { return queue.put(chain, round, version, deadline); });
}

std::optional<Request> get(PromptQueue& queue, std::optional<double> timeout_s) {
  return block(
      queue, timeout_s, [&] { return queue.try_get(); },
      [&](ngu::Deadline deadline) { return queue.get(deadline); });
}

}  // namespace

PYBIND11_MODULE(_queue, module) {
  module.doc() = "The bounded, lock-free queue of rounds waiting to be sampled.";
  py::register_exception<QueueClosed>(module, "QueueClosed");

  py::class_<Request>(module, "Request", "One round of a chain, as it left the queue.")
      .def_readonly("chain", &Request::chain)
      .def_readonly("round", &Request::round)
      .def_readonly("version", &Request::version)
      .def_readonly("queued_s", &Request::queued_s, "time.monotonic() when it entered the queue.")
      .def_readonly("waited_s", &Request::waited_s, "Seconds that it spent in the queue.")
      .def("age", &Request::age, py::arg("current_version"), "Versions since it was queued.")
      .def("__repr__", [](const Request& r) {
        return py::str("Request(chain={}, round={}, version={}, queued_s={}, waited_s={})")
            .format(r.chain, r.round, r.version, r.queued_s, r.waited_s);
      });

  py::class_<PromptQueue>(module, "PromptQueue", "A FIFO for any mix of producers and consumers.")
      .def(py::init<std::int64_t>(), py::arg("capacity"))
      .def("put", &put, py::arg("chain"), py::arg("round"), py::arg("version"),
           py::arg("timeout_s") = py::none(), "Add a request, waiting for room. False on time-out.")
      .def("get", &get, py::arg("timeout_s") = py::none(),
           "Take the oldest request, waiting for one. None on time-out.")
      .def("close", &PromptQueue::close,
           "Make blocked calls, and later ones whose timeout_s is not 0, raise QueueClosed.")
      .def("__len__", &PromptQueue::size)
      .def_property_readonly("closed", &PromptQueue::closed)
      .def_property_readonly("capacity", &PromptQueue::capacity);
}
