// The stored type, and how many elements of it a CUDA thread moves at once.
#pragma once

#include "common/base.h"

using T = DTYPE;
#ifdef PACK
constexpr int N = PACK;
#else
constexpr int N = 1;
#endif
