// At exit, CPython before 3.14 ends a daemon thread with `pthread_exit`, inside any call that takes
// the GIL. That unwinds the stack, and would run our destructors without the GIL, or terminate the
// process at a `noexcept`. No `catch` can come before the destructors of inner frames.
//
// But the unwinder asks a frame's personality routine before it touches the frame, and the linker
// (`--wrap`) makes this the routine of every frame in the module, nanobind's included. Such a
// thread stops here for good, with all that it holds, as it does in CPython 3.14.
#include <Python.h>
#include <unistd.h>
#include <unwind.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception*, _Unwind_Context*);

[[gnu::used]] _Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                              _Unwind_Exception_Class kind,
                                                              _Unwind_Exception* exception,
                                                              _Unwind_Context* context) {
  if ((actions & _UA_FORCE_UNWIND) != 0 && Py_IsInitialized() == 0) {
    for (;;) pause();
  }
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
// NOLINTEND(bugprone-reserved-identifier)
