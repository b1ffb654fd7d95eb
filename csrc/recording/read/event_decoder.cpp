#include "recording/read/event_decoder.h"

#include <utility>

namespace simple_trace::recording {

void EventDecoder::start_block() {
  tape_.clear();
  model_ = 0;
  history_.clear();
  corrections_ = {};
  places_.clear();
  new_place_ = 0;
}

EventDecoder::Event EventDecoder::predicted(uint64_t delay_ns) const {
  if (model_ == tape_.size() || delay_ns > INT64_MAX) throw Malformed();
  const Past& model = tape_[model_];
  return {model.signature, model.operands, model.flags, static_cast<int64_t>(delay_ns), model_};
}

EventDecoder::Event EventDecoder::read(ByteReader payload) const {
  const uint64_t jump = payload.number_up_to(tape_.size());
  return {static_cast<uint32_t>(payload.number_up_to(kMaxSlotSize)),
          static_cast<uint16_t>(payload.number_up_to(UINT16_MAX)),
          static_cast<uint8_t>(payload.number()), payload.signed_number(),
          jump != 0 ? tape_.size() - jump : model_};
}

void EventDecoder::take(const Event& event, const Definitions<Symbol>& symbols, Where* where,
                        std::vector<Operand>& operands) {
  const Past* model = event.model < tape_.size() ? &tape_[event.model] : nullptr;
  uint32_t place = where != nullptr ? std::exchange(new_place_, 0) : 0;
  if (where != nullptr && place == 0 && model != nullptr && model->place != 0) {
    place = model->place;
    const int64_t step = where->step;
    *where = places_[place - 1];
    where->step = step;
  }
  const uint32_t first_operand = history_.end();
  take_operands(event.operands, model, symbols, operands);
  tape_.push_back({event.signature, place, first_operand, event.operands, event.flags});
  model_ = event.model + 1;
}

void EventDecoder::take_operands(uint32_t count, const Past* model,
                                 const Definitions<Symbol>& symbols,
                                 std::vector<Operand>& operands) {
  operands.clear();
  history_.make_room(count);
  const auto repeat = [&](uint32_t distance) {
    history_.add(operands.emplace_back(history_.back(distance)), distance);
  };
  const auto predict_until = [&](uint64_t end) {
    if (end > count || (end > operands.size() && (model == nullptr || model->operands != count)))
      throw Malformed();
    while (operands.size() < end)
      repeat(history_.predicted_distance(model->first_operand + operands.size()));
  };
  constexpr auto kWays = static_cast<uint64_t>(Correction::kCount);
  while (!corrections_.empty()) {
    const uint64_t code = corrections_.number();
    predict_until(operands.size() + code / kWays);
    if (operands.size() == count) throw Malformed();
    const auto how = static_cast<Correction>(code % kWays);
    if (how == Correction::Earlier) {
      const uint64_t distance = corrections_.number();
      if (!history_.reaches(distance)) throw Malformed();
      repeat(distance);
      continue;
    }
    Operand& operand = operands.emplace_back();
    operand.number = history_.number_of(corrections_.signed_number());
    if (how == Correction::Named) {
      operand.parameter = symbols.at(corrections_.number());
      operand.role = symbols.at(corrections_.number());
    }
    history_.add(operand, 0);
  }
  predict_until(count);
}

}  // namespace simple_trace::recording
