// Finds the tensors in each param's entry of optimizer.state.
//
// A lookup by param runs Tensor.__hash__, which is Python code, and even one by name costs three
// times as much as reading a dict's next item. But entries nearly always come in the params' order.
// So they pass through a pipeline, whose stages each follow one link and prefetch the next.
#pragma once

#include <array>

#include "bindings/lookahead.h"

namespace apex::bindings {

class StateReader {
 public:
  static constexpr int kMaxKeys = 8;
  using Keys = std::array<py::handle, kMaxKeys>;  // strings, or null
  // By key. Of a DTensor its shard, and null for what is missing or no tensor.
  using Tensors = std::array<const at::Tensor*, kMaxKeys>;

  StateReader(py::object state, const Keys& keys) : state_(std::move(state)), keys_(keys) {
    TORCH_CHECK_TYPE(PyDict_Check(state_.ptr()), "optimizer.state must be a dict");
    restart();
  }

  // Those of the next entry if it is this param's, and otherwise null.
  const Tensors* advance(py::handle param) {
    const Entry& entry = in_line(0);
    if (entry.param != param.ptr()) return nullptr;
    resume_at_ = entry.end;
    turn();
    return &entry.tensors;
  }

  const Tensors& look_up(py::handle param) {
    found_.dict = find(state_, param).ptr();
    read_values(found_);
    unwrap_values(found_);
    read_tensors(found_);
    return found_.tensors;
  }

  // Call after Python code that may have changed the state.
  void restart() {
    line_ = {};
    recent_keys_ = {};
    position_ = resume_at_;
    for (int i = 0; i < kStages; ++i) turn();
  }

 private:
  static constexpr int kStages = 7;
  static constexpr int kNoKey = -1;

  struct Value {
    PyObject* object;
    int key;
  };

  struct Entry {
    PyObject* param;
    PyObject* dict;
    Py_ssize_t end;  // the position in the state after it
    int size;
    std::array<Value, kMaxKeys> values;
    Tensors tensors;

    std::span<Value> known() { return std::span(values).first(size); }
  };

  Entry& in_line(size_t place) { return line_[(front_ + place) % line_.size()]; }

  [[gnu::flatten, gnu::noinline]] void turn() {
    ++front_;
    Entry& last = in_line(kStages - 1);
    if (PyDict_Next(state_.ptr(), &position_, &last.param, &last.dict) == 0)
      last.param = last.dict = nullptr;
    last.end = position_;
    prefetch<8, offsetof(PyDictObject, ma_keys)>(last.dict);
    if (PyObject* dict = in_line(5).dict; is_dict(dict))
      prefetch<0, 64, 119>(reinterpret_cast<PyDictObject*>(dict)->ma_keys);  // of five strings
    read_values(in_line(4));
    unwrap_values(in_line(3));
    read_tensors(in_line(2));
    for (Entry& entry = in_line(1); const Value& value : entry.known()) {
      if (const at::Tensor* tensor = entry.tensors[value.key]) prefetch_storage(*tensor);
    }
  }

  static bool is_dict(PyObject* object) { return object != nullptr && PyDict_Check(object); }

  void read_values(Entry& entry) {
    entry.size = 0;
    if (!is_dict(entry.dict)) return;
    Py_ssize_t position = 0;
    for (Py_ssize_t i = 0, items = PyDict_GET_SIZE(entry.dict); i < items; ++i) {
      PyObject* name = nullptr;
      PyObject* object = nullptr;
      PyDict_Next(entry.dict, &position, &name, &object);
      Value& recent = recent_keys_[static_cast<size_t>(i) % recent_keys_.size()];
      if (recent.object != name) [[unlikely]]
        recent = {name, key_named(name)};
      if (recent.key == kNoKey || entry.size == kMaxKeys) continue;
      prefetch_object(object);
      entry.values[entry.size++] = {object, recent.key};
    }
  }

  static void unwrap_values(Entry& entry) {
    for (Value& value : entry.known()) {
      if (is_plain_tensor(value.object)) continue;
      if (const py::handle shard = slot<"_local_tensor">(value.object)) {
        prefetch_object(shard);
        value.object = shard.ptr();
      }
    }
  }

  static void read_tensors(Entry& entry) {
    entry.tensors = {};
    for (const Value& value : entry.known()) {
      const at::Tensor* tensor = entry.tensors[value.key] = as_tensor(value.object);
      if (tensor != nullptr) prefetch_impl(*tensor);
    }
  }

  // By its text, since the names in a loaded checkpoint are not interned.
  [[gnu::noinline]] int key_named(PyObject* name) const {
    for (int key = 0; key < kMaxKeys && PyUnicode_Check(name); ++key) {
      if (keys_[key] && PyUnicode_Compare(name, keys_[key].ptr()) == 0) return key;
    }
    return kNoKey;
  }

  const py::object state_;
  const Keys keys_;
  std::array<Value, 16> recent_keys_{};  // the name that each place in an entry last had
  std::array<Entry, kStages + 1> line_{};
  Entry found_{};
  size_t front_ = 0;
  Py_ssize_t position_ = 0;
  Py_ssize_t resume_at_ = 0;
};

}  // namespace apex::bindings
