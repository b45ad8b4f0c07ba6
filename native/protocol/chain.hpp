#pragma once

namespace tw {

template <class Node>
struct Hook {
  Node* previous = nullptr;
  Node* next = nullptr;
};

// A circular list threaded through hook number `hook` of its nodes, sorted by their `sequence`.
// It allocates nothing and owns nothing.
template <class Node>
class Chain {
 public:
  Node* front() const { return front_; }

  // Constant time for a node that is newer than all the others.
  void insert(Node& node, int hook) {
    if (front_ == nullptr) {
      front_ = &node;
      node.hooks[hook] = {&node, &node};
      return;
    }
    Node* before = front_->hooks[hook].previous;
    if (node.sequence < front_->sequence) {
      front_ = &node;
    } else {
      while (before->sequence > node.sequence) before = before->hooks[hook].previous;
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

  template <class Visit>
  void for_each(int hook, Visit visit) const {
    if (front_ == nullptr) return;
    Node* node = front_;
    do {
      visit(*node);
      node = node->hooks[hook].next;
    } while (node != front_);
  }

 private:
  Node* front_ = nullptr;
};

}  // namespace tw
