// A small torch/extension.h: what the wrappers around kernels use. It builds in a fraction of a second, where torch's
// own takes half a minute. Tensors live in Python, and extension.py does the operations on them.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "types.h"

#include "tensor.h"

#include "accessors.h"
#include "macros.h"
#include "module.h"
#include "streams.h"

namespace torch {
using namespace at;
namespace cuda {
inline void synchronize(int = -1) {}
inline bool is_available() { return true; }
}  // namespace cuda
}  // namespace torch
