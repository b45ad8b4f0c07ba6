#include "link/tcp/openssl.hpp"

#include <dlfcn.h>

#include <stdexcept>

namespace tw {
namespace {

void* found(void* address) {
  if (address != nullptr) return address;
  const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe): each thread has its own
  throw std::runtime_error(reason != nullptr ? reason : "a function is missing");
}

}  // namespace

OpenSsl::OpenSsl(const char* file) : library_(found(dlopen(file, RTLD_NOW | RTLD_LOCAL))) {}

// It also searches libcrypto, which libssl depends on.
OpenSsl::Symbol OpenSsl::find(const char* name) const { return {found(dlsym(library_, name))}; }

const OpenSsl& OpenSsl::load(const char* file) {
  static const OpenSsl kLoaded(file);
  return kLoaded;
}

const OpenSsl& OpenSsl::loaded() { return load(nullptr); }

}  // namespace tw
