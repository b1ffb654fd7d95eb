#pragma once

// Debian 12 has Catch2 2, and later releases have Catch2 3.
#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>

#else
#include <catch2/catch.hpp>
#endif
