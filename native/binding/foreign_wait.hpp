// A wait for requests that happens elsewhere, such as on a torch future. The engines count its time
// and list it, while their progress threads do the driving.
#pragma once

#include "binding/python.hpp"

namespace tw {

void add_foreign_wait_type(nb::module_& module);

}  // namespace tw
