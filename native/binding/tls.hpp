// TLS as Python sees it: a session that shakes hands there, and then passes to a link.
#pragma once

#include "binding/python.hpp"
#include "link/tcp/tls_session.hpp"

namespace tw {

// Empties a `TlsSession` of Python's. Null for None.
std::unique_ptr<TlsSession> take_tls_session(nb::handle session);

void add_tls(nb::module_& module);

}  // namespace tw
