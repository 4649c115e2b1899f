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

// Request is a named tuple, which is much cheaper to make and to read than a bound class.
PyStructSequence_Field request_fields[] = {
    {"chain", "The chain's number."},
    {"round", "The round's number within its chain."},
    {"version", "The version of the weights given to put."},
    {"queued_s", "time.monotonic() when it entered the queue."},
    {"waited_s", "Seconds that it spent in the queue."},
    {nullptr, nullptr}};
PyStructSequence_Desc request_description = {
    "ngu._queue.Request", "One round of a chain, as it left the queue.", request_fields, 5};
PyTypeObject* request_type = nullptr;

py::object to_python(const Request& request) {
  py::object fields[] = {py::int_(request.chain), py::int_(request.round),
                         py::int_(request.version), py::float_(request.queued_s),
                         py::float_(request.waited_s)};
  PyObject* const tuple = PyStructSequence_New(request_type);
  if (tuple == nullptr) throw py::error_already_set();
  Py_ssize_t position = 0;
  for (auto& field : fields) PyStructSequence_SetItem(tuple, position++, field.release().ptr());
  return py::reinterpret_steal<py::object>(tuple);
}

std::int64_t age(py::handle request, std::int64_t current_version) {
  return current_version - request.attr("version").cast<std::int64_t>();
}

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

py::object get(PromptQueue& queue, std::optional<double> timeout_s) {
  const auto request = block(
      queue, timeout_s, [&] { return queue.try_get(); },
      [&](ngu::Deadline deadline) { return queue.get(deadline); });
  return request ? to_python(*request) : py::none();
}

}  // namespace

PYBIND11_MODULE(_queue, module) {
  module.doc() = "The bounded, lock-free queue of rounds waiting to be sampled.";
  py::register_exception<QueueClosed>(module, "QueueClosed");

  request_type = PyStructSequence_NewType(&request_description);
  if (request_type == nullptr) throw py::error_already_set();
  const py::handle request(reinterpret_cast<PyObject*>(request_type));
  request.attr("age") =
      py::cpp_function(&age, py::name("age"), py::is_method(request), py::arg("current_version"),
                       "How many versions have passed since this request's.");
  module.attr("Request") = request;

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
