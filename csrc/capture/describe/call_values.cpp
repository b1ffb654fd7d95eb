#include "capture/describe/call_values.h"

#include "capture/describe/digester.h"
#include "capture/describe/operators.h"

namespace simple_trace::capture {

void BoxedValues::add_to(Digester& digester) const {
  for (const c10::IValue& value : values_) digester.add(value);
}

FactoryOptions BoxedValues::factory_options(const Schema& schema) const {
  FactoryOptions options;
  for (size_t i = 0; i < values_.size(); ++i) {
    const c10::IValue& value = values_[i];
    const c10::TypeKind type = schema.arguments[i].type;
    if (value.isDevice()) options.device = value.toDevice();
    if (value.isInt() && type == c10::TypeKind::ScalarTypeType)
      options.dtype = value.toScalarType();
    if (value.isInt() && type == c10::TypeKind::LayoutType) options.layout = value.toLayout();
  }
  return options;
}

}  // namespace simple_trace::capture
