/* What every extension on the quick path is linked with: the definitions that the stand-in headers leave out. */
#define NDEBUG /* Python's macros would put this file's path into assertions. */
#include <Python.h>
#include <cxxabi.h>
#include <torch/extension.h>

#include <sstream>
#include <stdexcept>
#include <vector>

#include "tensors.hpp"
#include "functions.hpp"
