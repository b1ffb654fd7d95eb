#pragma once

#include <functional>
#include <list>
#include <memory>

namespace simple_trace::model {

// Its handler is called for as long as it lives. It must not outlive its Event.
using Subscription = std::shared_ptr<void>;

// Calls its handlers in the order in which they subscribed.
template <class... Arguments>
class Event {
 public:
  [[nodiscard]] Subscription subscribe(std::function<void(Arguments...)> handler) {
    const auto entry = handlers_.insert(handlers_.end(), std::move(handler));
    return {nullptr, [this, entry](void* /*null*/) { handlers_.erase(entry); }};
  }
  void operator()(Arguments... arguments) const {
    for (const auto& handler : handlers_) handler(arguments...);
  }

 private:
  std::list<std::function<void(Arguments...)>> handlers_;
};

// A base for classes whose member functions handle events.
class Subscriber {
 public:
  Subscriber() = default;
  Subscriber(const Subscriber&) = delete;
  Subscriber& operator=(const Subscriber&) = delete;

 protected:
  template <class Derived, class... Arguments>
  void subscribe(Event<Arguments...>& event, void (Derived::*handler)(Arguments...)) {
    keep(event.subscribe([this, handler](Arguments... arguments) {
      (static_cast<Derived*>(this)->*handler)(arguments...);
    }));
  }
  void keep(Subscription subscription) { subscriptions_.push_back(std::move(subscription)); }

 private:
  std::list<Subscription> subscriptions_;
};

}  // namespace simple_trace::model
