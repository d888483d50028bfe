// The macros that kernel-builder gives a binding, for builds made without it.
#pragma once

#include <cstddef>

#define LANEWISE_PASTE(a, b) a##b
#define LANEWISE_QUOTE(a) #a
#define CONCAT(a, b) LANEWISE_PASTE(a, b)
#define STRINGIFY(a) LANEWISE_QUOTE(a)

// One more round of expansion lets the namespace be a macro.
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

// PyModuleDef, whose layout Python's stable ABI fixes. Spelling it out spares users Python's headers, which
// distributions pack separately, and spares a cross build those of the other machine.
struct EmptyPythonModule {
  std::ptrdiff_t references = 1;
  void* interpreter_state[4] = {};
  const char* name;
  void* contents[7] = {};

  explicit EmptyPythonModule(const char* module_name) : name(module_name) {}
};

extern "C" void* PyModule_Create2(EmptyPythonModule* definition, int abi_version);

// Makes the library importable. Importing it runs the static registrations.
#define REGISTER_EXTENSION(name)                                                    \
  extern "C" __attribute__((visibility("default"))) void* CONCAT(PyInit_, name)() { \
    static EmptyPythonModule definition(STRINGIFY(name));                           \
    return PyModule_Create2(&definition, 3);                                        \
  }
