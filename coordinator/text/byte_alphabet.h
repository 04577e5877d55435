// The two ways in which vocabularies spell raw bytes.

#ifndef QUIRE_COORDINATOR_TEXT_BYTE_ALPHABET_H_
#define QUIRE_COORDINATOR_TEXT_BYTE_ALPHABET_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace quire {

// Byte-level vocabularies give each byte a printable character: " a" is "Ġa".
std::string SpellByteLevel(std::string_view bytes);
// The inverse. A spelling with other characters stands for itself.
std::string ReadByteLevel(std::string_view spelling);

// Byte-fallback vocabularies have a token such as "<0x0A>" for each byte.
std::string SpellFallbackByte(uint8_t byte);
std::optional<char> ReadFallbackByte(std::string_view spelling);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_BYTE_ALPHABET_H_
