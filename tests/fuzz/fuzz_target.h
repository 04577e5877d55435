// Each *_fuzzer.cc defines quire::Fuzz, which entry.cc hands to libFuzzer.

#ifndef QUIRE_TESTS_FUZZ_FUZZ_TARGET_H_
#define QUIRE_TESTS_FUZZ_FUZZ_TARGET_H_

#include <cstdlib>
#include <string_view>

namespace quire {

void Fuzz(std::string_view input);

// libFuzzer saves the input and prints the stack.
inline void Require(bool property) {
  if (!property) std::abort();
}

}  // namespace quire

#endif  // QUIRE_TESTS_FUZZ_FUZZ_TARGET_H_
