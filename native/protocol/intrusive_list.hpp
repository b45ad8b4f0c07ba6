// A circular list threaded through hook number `hook` of its nodes, sorted by their `sequence`.
// It allocates nothing and owns nothing.
#pragma once

#include <cstdint>

#include "os/containers.hpp"

namespace tw {

template <class Node>
struct Hook {
  Node* previous = nullptr;
  Node* next = nullptr;
};

template <class Node>
class IntrusiveList {
 public:
  Node* front() const { return front_; }
  Node* back(int hook) const { return front_ != nullptr ? front_->hooks[hook].previous : nullptr; }

  // It searches from both ends, so the oldest and the newest node take constant time.
  void insert(Node& node, int hook) {
    if (front_ == nullptr) {
      front_ = &node;
      node.hooks[hook] = {&node, &node};
      return;
    }
    Node* before = front_->hooks[hook].previous;
    for (Node* later = front_; before->sequence > node.sequence; later = later->hooks[hook].next) {
      if (later->sequence > node.sequence) {
        before = later->hooks[hook].previous;
        if (later == front_) front_ = &node;
        break;
      }
      before = before->hooks[hook].previous;
    }
    Node* after = before->hooks[hook].next;
    node.hooks[hook] = {before, after};
    before->hooks[hook].next = &node;
    after->hooks[hook].previous = &node;
  }

  void remove(Node& node, int hook) {
    const auto [before, after] = node.hooks[hook];
    before->hooks[hook].next = after;
    after->hooks[hook].previous = before;
    if (front_ == &node) front_ = after == &node ? nullptr : after;
    node.hooks[hook] = {};
  }

  // Appends its oldest nodes to `out`, until that has `most`.
  void list(int hook, SureVector<Node*>& out, size_t most = SIZE_MAX) const {
    for (Node* node = front_; node != nullptr && out.size() < most;) {
      out.push_back(node);
      node = node->hooks[hook].next == front_ ? nullptr : node->hooks[hook].next;
    }
  }

 private:
  Node* front_ = nullptr;
};

}  // namespace tw
