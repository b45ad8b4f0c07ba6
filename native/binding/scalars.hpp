// The parts of a description that are neither arrays nor containers.
#pragma once

#include "binding/python.hpp"
#include "data/bytes.hpp"

namespace tw {

// Whether it is None, a number, a str, bytes, a bytearray or a set.
bool is_plain(PyObject* object);
bool is_mapping(PyObject* object);

// Writes the node of None or of a number. False for anything else.
bool put_number(Bytes& out, PyObject* object);

// Of a str, in UTF-8, or of bytes, a bytearray or a memoryview. They stay in place while `owner`
// lives.
ByteView bytes_in(PyObject* object, nb::object& owner);

// Writes the node of what `flatten` returned, which its value's must follow.
void put_name(Bytes& out, nb::handle flattened);

}  // namespace tw
