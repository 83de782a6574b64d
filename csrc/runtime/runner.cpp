// The plan runner as Python functions. It knows no operator. opspack/runtime/plans/runner.py loads it.
//
// The plans of a launcher are filed under the signature of their arguments: everything about them but addresses,
// sizes, strides and integers. The tables are locked only while the GIL is held, so a fork finds them free.
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/frame.h"
#include "runtime/python.h"

constexpr int kMaxPlans = 64;         // For one signature. Each is tried in turn.
constexpr int kMaxSignatures = 4096;  // For one launcher.
constexpr int kMaxStatics = 65536;    // Distinct strings and dtypes among all signatures.

// What the loader hands over, as a tuple in this order.
enum Object {
  kNoneObject, kTrueObject, kUnknown, kDirect, kUnusual, kNeedsGrad, kTensorType, kParameterType, kIntType, kBoolType, kFloatType, kStrType,
  kDtypeType, kListType, kTupleType, kSizeType, kImplName, kRequiresGradName, kIsNestedName, kIsNeg, kIsConj,
  kWrapTensors, kReport, kObservers, kStatics, kObjects
};

namespace {

using Plans = std::vector<std::shared_ptr<const Plan>>;
using Signature = std::basic_string<char>;

PyObject* objects[kObjects];
std::vector<PyObject*> observers;  // Functions that tell whether something would see an op.
std::mutex lock;
std::map<i64, std::map<Signature, std::shared_ptr<const Plans>>> tables;  // A run keeps the list that it began with.
std::vector<const volatile u64*> gpu_faults;
i64 statics = 0;

// Owns a reference, which may be null after an exception.
class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {}
  Reference(const Reference&) = delete;
  ~Reference() { Py_DecRef(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

PyObject* shared(PyObject* object) { return Py_IncRef(object), object; }

// Takes the references to `items`.
PyObject* tuple_of(PyObject* const* items, size_t count) {
  PyObject* tuple = PyTuple_New(ptrdiff_t(count));
  bool whole = tuple != nullptr;
  for (size_t i = 0; i < count; ++i) {
    whole = whole && items[i] != nullptr;
    if (whole) {
      PyTuple_SetItem(tuple, ptrdiff_t(i), items[i]);
    } else {
      Py_DecRef(items[i]);
    }
  }
  return whole ? tuple : (Py_DecRef(tuple), nullptr);
}

// Takes the references to `arguments`.
PyObject* call(Object function, std::initializer_list<PyObject*> arguments) {
  const Reference tuple(tuple_of(arguments.begin(), arguments.size()));
  return tuple ? PyObject_CallObject(objects[function], tuple) : nullptr;
}

// An exception counts as true.
bool may_hold(PyObject* result) {
  const Reference held(result);
  const int truth = held ? PyObject_IsTrue(held) : -1;
  if (truth < 0) PyErr_Clear();
  return truth != 0;
}

bool read_integer(PyObject* object, i64& value) {
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

// Reads Python arguments into a frame and a signature. opspack/runtime/plans/recorder.py walks them in the same order.
class Arguments {
 public:
  Frame frame;
  Signature signature;
  bool requires_grad = false;  // Of any tensor, if it is asked for.

  explicit Arguments(bool asks_for_grad) : asks_for_grad_(asks_for_grad) { signature.reserve(192); }

  // False for an argument that a plan cannot take.
  bool read(PyObject* object, int depth = 0) {
    if (object == objects[kNoneObject]) return note(kNoneObject);
    const Reference type(PyObject_Type(object));
    const auto is = [&](Object wanted) { return type == objects[wanted]; };
    i64 value;
    if (is(kTensorType) || is(kParameterType)) return read_tensor(object);
    if (is(kIntType)) return read_integer(object, value) && frame.add(value) && note(kIntType);
    if (is(kBoolType)) return note(kBoolType, object == objects[kTrueObject]);
    if (is(kStrType) || is(kDtypeType)) return read_static(object);
    if (is(kFloatType)) {
      const double number = PyFloat_AsDouble(object);
      memcpy(&value, &number, sizeof value);
      return note(kFloatType) && note(kFloatType, u32(value)) && note(kFloatType, u64(value) >> 32);
    }
    if (depth > 1 || !(is(kTupleType) || is(kListType) || is(kSizeType))) return false;
    const ptrdiff_t count = PySequence_Size(object);
    for (ptrdiff_t i = 0; i < count; ++i) {
      const Reference item(PySequence_GetItem(object, i));
      if (!item) return PyErr_Clear(), false;
      if (!read(item, depth + 1)) return false;
    }
    return note(kListType, u64(count));
  }

  bool has_tensors() const { return tensor_count_ > 0; }

  ~Arguments() {
    while (tensor_count_ > 0) Py_DecRef(tensors_[--tensor_count_]);
  }

 private:
  bool note(Object kind, u64 detail = 0) {
    const u64 word = detail << 8 | kind;
    signature.append(reinterpret_cast<const char*>(&word), sizeof word);
    return true;
  }

  // A string may be long, so a signature has only its number.
  bool read_static(PyObject* object) {
    i64 number;
    if (PyObject* known = PyDict_GetItem(objects[kStatics], object)) return read_integer(known, number) && note(kStrType, number);
    {
      const std::lock_guard<std::mutex> held(lock);
      if (statics == kMaxStatics) return false;
      number = statics++;
    }
    const Reference entry(PyLong_FromLongLong(number));
    if (!entry || PyDict_SetItem(objects[kStatics], object, entry)) return PyErr_Clear(), false;
    return note(kStrType, number);
  }

  bool read_tensor(PyObject* tensor) {
    if (tensor_count_ == kMaxTensors || may_hold(PyObject_GetAttr(tensor, objects[kIsNestedName]))) return false;
    for (Object flag : {kIsNeg, kIsConj}) {
      if (may_hold(PyObject_CallFunctionObjArgs(objects[flag], tensor, nullptr))) return false;
    }
    requires_grad = requires_grad || (asks_for_grad_ && may_hold(PyObject_GetAttr(tensor, objects[kRequiresGradName])));
    // A handle points to a tensor, which is nothing but the address of its implementation.
    const Reference implementation(PyObject_GetAttr(tensor, objects[kImplName]));
    if (!implementation) return PyErr_Clear(), false;
    i64& address = implementations_[tensor_count_];
    tensors_[tensor_count_++] = shared(tensor);  // Another thread could take it out of its list.
    u64 detail;
    return read_integer(implementation, address) && frame.add(reinterpret_cast<TensorHandle*>(&address), detail) &&
           note(kTensorType, detail);
  }

  const bool asks_for_grad_;
  PyObject* tensors_[kMaxTensors];
  i64 implementations_[kMaxTensors];
  int tensor_count_ = 0;
};

// The plans to try, and whether to record another if none holds.
std::shared_ptr<const Plans> find(i64 table, const Signature& signature, bool& has_room) {
  const std::lock_guard<std::mutex> held(lock);
  has_room = false;
  for (const volatile u64* record : gpu_faults) {
    if (record[0] != 0 || record[2] != 0) return nullptr;  // The launcher decides whether to raise it now.
  }
  const auto& signatures = tables[table];
  const auto found = signatures.find(signature);
  has_room = found == signatures.end() ? signatures.size() < kMaxSignatures : found->second->size() < kMaxPlans;
  return found == signatures.end() ? nullptr : found->second;
}

PyObject* results_of(const Plan& plan, Frame& frame) {
  if (plan.returns == kNothing) return shared(objects[kNoneObject]);
  PyObject* handles[kMaxTensors];
  for (size_t i = 0; i < plan.results.size(); ++i) {
    handles[i] = PyCapsule_New(frame.take(plan.results[i]), nullptr, nullptr);
  }
  const Reference list(call(kWrapTensors, {tuple_of(handles, plan.results.size())}));
  if (!list) return nullptr;
  if (plan.returns == kTensor) return PySequence_GetItem(list, 0);
  return plan.returns == kTuple ? PySequence_Tuple(list) : shared(list);
}

// Has Python raise, or warn of, what the frame has met. False if it raised.
bool report(const Frame& frame) {
  const Fault* faults = frame.faults;
  if (frame.failure == kNoFailure && faults[0].head == 0 && faults[1].head == 0) return true;
  const auto integer = PyLong_FromLongLong;
  const Reference result(call(kReport, {integer(frame.failure), integer(frame.status), integer(faults[0].head),
                                        integer(faults[0].value), integer(faults[1].head), integer(faults[1].value)}));
  return result != nullptr;
}

// `run(table, arguments)` returns the launcher's result. Else it has done nothing, and returns why:
//   kUnusual    A plan cannot take such arguments. For an `eager` call, also: something would see the op.
//   kNeedsGrad  For an `eager` call, autograd would see it.
//   kUnknown    No plan holds, and one is wanted.
//   kDirect     None is wanted, as for any table below 0.
PyObject* run(PyObject* const* given, bool eager) {
  for (size_t i = 0; eager && i < observers.size(); ++i) {
    if (may_hold(PyObject_CallNoArgs(observers[i]))) return shared(objects[kUnusual]);
  }
  Arguments arguments(eager && aoti_torch_grad_mode_is_enabled());
  i64 table;
  if (!read_integer(given[0], table) || !arguments.read(given[1]) || !arguments.has_tensors()) {
    return shared(objects[kUnusual]);
  }
  if (arguments.requires_grad) return shared(objects[kNeedsGrad]);
  if (table < 0) return shared(objects[kDirect]);
  bool has_room;
  const std::shared_ptr<const Plans> plans = find(table, arguments.signature, has_room);
  Frame& frame = arguments.frame;
  const Plan* chosen = nullptr;
  bool executed = false;
  if (plans) {
    void* const thread = PyEval_SaveThread();
    for (size_t i = 0; i < plans->size() && !chosen; ++i) {
      if (frame.prepare(*(*plans)[i])) chosen = (*plans)[i].get();
    }
    // If an allocation has failed, the launcher will raise torch's own error for it.
    executed = chosen && chosen->returns != kRefusal && frame.failure == kNoFailure;
    if (executed) frame.execute(*chosen);
    PyEval_RestoreThread(thread);
  }
  if (!executed) return shared(objects[!chosen && has_room ? kUnknown : kDirect]);
  return report(frame) ? results_of(*chosen, frame) : nullptr;
}

// `add(table, arguments, words)` files a plan that was recorded for `arguments`. It returns what is wrong with it, as a
// nonzero number.
PyObject* add(PyObject* const* given) {
  Arguments arguments(false);
  i64 table;
  char* bytes;
  ptrdiff_t size;
  if (PyBytes_AsStringAndSize(given[2], &bytes, &size)) return nullptr;
  if (!read_integer(given[0], table) || !arguments.read(given[1])) return PyLong_FromLongLong(0);
  std::vector<i64> words(size_t(size) / sizeof(i64));
  if (!words.empty()) memcpy(words.data(), bytes, words.size() * sizeof(i64));
  std::shared_ptr<const Plan> plan;
  try {
    plan = std::make_shared<const Plan>(Words(words.data(), words.size()));
  } catch (const std::invalid_argument&) {
    return PyLong_FromLongLong(1);
  }
  if (!arguments.frame.has_inputs_of(*plan)) return PyLong_FromLongLong(2);
  {
    const std::lock_guard<std::mutex> held(lock);
    std::shared_ptr<const Plans>& filed = tables[table][arguments.signature];
    auto longer = filed ? std::make_shared<Plans>(*filed) : std::make_shared<Plans>();
    longer->push_back(plan);
    filed = longer;
  }
  return PyLong_FromLongLong(0);
}

template <ptrdiff_t kCount, PyObject* (*function)(PyObject* const*)>
PyObject* entry(PyObject*, PyObject* const* given, ptrdiff_t count) {
  try {
    return count == kCount ? function(given) : shared(objects[kUnusual]);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* run_below_dispatcher(PyObject* const* given) { return run(given, false); }
PyObject* run_eagerly(PyObject* const* given) { return run(given, true); }

struct MethodDefinition {  // PyMethodDef
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ptrdiff_t);
  int flags = 0x80;  // METH_FASTCALL
  const char* doc = nullptr;
};

MethodDefinition methods[] = {
    {"run", entry<2, run_below_dispatcher>}, {"run_eagerly", entry<2, run_eagerly>}, {"add", entry<3, add>}};

}  // namespace

extern "C" {

void* start_threads = nullptr;  // By this name, the loader of every library of ours sees that it exports its symbols.

// The name of a function to import, or null past the last.
const char* opspack_import_name(size_t number) {
  return number < sizeof kImports / sizeof *kImports ? kImports[number].name : nullptr;
}

void opspack_import(size_t number, void* function) {
  if (opspack_import_name(number)) memcpy(kImports[number].address, &function, sizeof function);
}

// The rest need the GIL. This keeps `given` for good, and returns the `methods` as a tuple.
PyObject* opspack_start(PyObject* given) {
  for (int i = 0; i < kObjects; ++i) {
    if (!(objects[i] = PySequence_GetItem(given, i))) return nullptr;
  }
  observers.clear();
  for (ptrdiff_t i = 0; i < PySequence_Size(objects[kObservers]); ++i) {
    observers.push_back(PySequence_GetItem(objects[kObservers], i));
  }
  PyObject* functions[3];
  for (int i = 0; i < 3; ++i) functions[i] = PyCFunction_NewEx(&methods[i], nullptr, nullptr);
  return tuple_of(functions, 3);
}

// No plan runs while one of these `count` records of GPUs has a fault.
void opspack_watch(const volatile u64* const* records, size_t count) {
  const std::lock_guard<std::mutex> held(lock);
  gpu_faults.assign(records, records + count);
}

void opspack_forget() {
  const std::lock_guard<std::mutex> held(lock);
  tables.clear();
}
}
