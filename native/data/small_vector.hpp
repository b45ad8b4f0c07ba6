// A vector of plain values whose first few need no allocation. If growing throws, it is unchanged.
#pragma once

#include <algorithm>
#include <span>
#include <type_traits>

#include "os/copy.hpp"
#include "os/reserve.hpp"

namespace tw {

template <class T, size_t kInline, Need kNeed = Need::kMayFail>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): `= default` would zero the storage
  SmallVector(const SmallVector& other) { append(other.data_, other.size_); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other);
    return *this;
  }
  ~SmallVector() { release(); }

  T* data() { return data_; }
  const T* data() const { return data_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }

  void clear() { size_ = 0; }
  void shrink_to(size_t size) { size_ = size; }
  void reserve(size_t count) {
    if (count > capacity_) grow(count);
  }
  // Adds `count` uninitialised elements and returns the first.
  T* extend(size_t count) {
    if (size_ + count > capacity_) [[unlikely]] {
      grow(size_ + count);
    }
    size_ += count;
    return end() - count;
  }
  void push_back(const T& value) { *extend(1) = value; }
  T pop_back() { return data_[--size_]; }
  void append(const T* values, size_t count) {
    if (count > 0) copy_few(extend(count), values, count * kElement);
  }
  void assign(std::span<const T> values) {
    clear();
    append(values.data(), values.size());
  }

 private:
  static constexpr size_t kElement = sizeof(T);  // NOLINT(bugprone-sizeof-expression)

  __attribute__((noinline)) void grow(size_t needed) {
    const size_t capacity = std::max(needed, 2 * capacity_);
    auto* grown = static_cast<T*>(allocate<kNeed>(capacity * kElement));
    std::copy_n(data_, size_, grown);
    release();
    data_ = grown;
    capacity_ = capacity;
  }
  void release() {
    if (capacity_ > kInline) deallocate(static_cast<void*>(data_), capacity_ * kElement);
  }

  T* data_ = inline_;
  size_t size_ = 0;
  size_t capacity_ = kInline;
  T inline_[kInline];
};

}  // namespace tw
