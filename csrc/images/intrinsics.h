// The vector instructions of x86, for the few kernels that the compiler cannot vectorise.
#pragma once

#include "../kernels/simd.h"

#ifdef TFS_X86_DISPATCH
#pragma GCC diagnostic push
#ifndef __clang__
// GCC 12 warns of its own header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
