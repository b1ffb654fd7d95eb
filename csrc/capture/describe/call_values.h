#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

namespace simple_trace::capture {

class Digester;
struct Schema;

// The arguments from which BackendSelect chooses a factory's backend.
struct FactoryOptions {
  std::optional<c10::ScalarType> dtype;
  std::optional<c10::Layout> layout;
  std::optional<c10::Device> device;
};

// A call's arguments, or what it returned. Boxing takes time, so it is put off until it is needed.
class CallValues {
 public:
  virtual c10::ArrayRef<c10::IValue> boxed() = 0;
  virtual void add_to(Digester& digester) const = 0;
  [[nodiscard]] virtual FactoryOptions factory_options(const Schema& schema) const = 0;
  // Whether the caller holds on to the tensors. A boxed kernel takes them off the stack.
  [[nodiscard]] virtual bool outlive_call() const = 0;

 protected:
  ~CallValues() = default;
};

// Values that are boxed already.
class BoxedValues final : public CallValues {
 public:
  explicit BoxedValues(c10::ArrayRef<c10::IValue> values) : values_(values) {}

  c10::ArrayRef<c10::IValue> boxed() override { return values_; }
  void add_to(Digester& digester) const override;
  [[nodiscard]] FactoryOptions factory_options(const Schema& schema) const override;
  [[nodiscard]] bool outlive_call() const override { return false; }

 private:
  c10::ArrayRef<c10::IValue> values_;
};

}  // namespace simple_trace::capture
