#include "coordinator/text/byte_alphabet.h"

#include <array>
#include <charconv>

#include "coordinator/text/utf8.h"

namespace quire {
namespace {

struct Alphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int, 256 + 68> byte_of{};  // 68 bytes are not printable.
};

// Printable Latin-1 bytes stand for themselves; the rest count up from U+0100.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  alphabet.byte_of.fill(-1);
  char32_t next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable =
        (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.character_of[byte] = printable ? byte : next++;
    alphabet.byte_of[alphabet.character_of[byte]] = byte;
  }
  return alphabet;
}();

}  // namespace

std::string SpellByteLevel(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    const char32_t c = kAlphabet.character_of[static_cast<uint8_t>(byte)];
    if (c < 0x80) {
      spelling += byte;
    } else {
      AppendCodePoint(c, spelling);
    }
  }
  return spelling;
}

std::string ReadByteLevel(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const char32_t c = PopCodePoint(rest);
    if (c >= kAlphabet.byte_of.size() || kAlphabet.byte_of[c] < 0) {
      return std::string(spelling);
    }
    bytes += static_cast<char>(kAlphabet.byte_of[c]);
  }
  return bytes;
}

std::string SpellFallbackByte(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  return {'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'};
}

std::optional<char> ReadFallbackByte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") ||
      spelling.back() != '>') {
    return std::nullopt;
  }
  uint8_t byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr !=
      &spelling[5]) {
    return std::nullopt;
  }
  return static_cast<char>(byte);
}

}  // namespace quire
