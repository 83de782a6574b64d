// Reads the JSON that opspack writes, whose numbers are integers. libtorch exports no parser.
#pragma once

#include <charconv>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/base.h"

namespace {

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(joined(parts...));
}

class Json {
 public:
  i64 number = 0;  // 1 for true.
  bool is_text = false;
  std::string text;
  std::string key;          // Its name, in an object.
  std::vector<Json> items;  // Of an array or an object.

  static Json parse(std::string_view source) { return Json(source, 0); }

  const Json* find(std::string_view name) const {
    for (const Json& item : items) {
      if (item.key == name) return &item;
    }
    return nullptr;
  }

  const Json& operator[](std::string_view name) const {
    if (const Json* found = find(name)) return *found;
    fail("a file's header lacks '", name, "'; use one that opspack wrote");
  }

  std::vector<i64> numbers() const {
    std::vector<i64> result;
    for (const Json& item : items) result.push_back(item.number);
    return result;
  }

 private:
  static void expect(bool holds) {
    if (!holds) fail("a file's header is not JSON; use one that opspack wrote");
  }

  static bool take(std::string_view& in, std::string_view word) {
    in.remove_prefix(lesser(in.find_first_not_of(" \n\r\t"), in.size()));
    return in.substr(0, word.size()) == word && (in.remove_prefix(word.size()), true);
  }

  static char next(std::string_view& in) {
    expect(!in.empty());
    const char first = in.front();
    in.remove_prefix(1);
    return first;
  }

  // From after the opening quote. Only control characters are spelled as numbers.
  static std::string read_text(std::string_view& in) {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string result;
    for (char letter; (letter = next(in)) != '"'; result += letter) {
      if (letter != '\\') continue;
      if ((letter = next(in)) == 'u') {
        expect(in.size() >= 4 && std::from_chars(in.data(), in.data() + 4, letter, 16).ec == std::errc());
        in.remove_prefix(4);
      } else {
        expect(kEscapes.find(letter) != kEscapes.npos);
        letter = kMeanings[kEscapes.find(letter)];
      }
    }
    return result;
  }

  Json(std::string_view& in, int depth) {
    expect(depth < 32);
    if (take(in, "\"")) {
      is_text = true, text = read_text(in);
    } else if (take(in, "[")) {
      read_items(in, "]", depth);
    } else if (take(in, "{")) {
      read_items(in, "}", depth);
    } else if (take(in, "true")) {
      number = 1;
    } else if (!take(in, "false") && !take(in, "null")) {
      const auto [end, error] = std::from_chars(in.data(), in.data() + in.size(), number);
      expect(error == std::errc());
      in.remove_prefix(size_t(end - in.data()));
    }
  }

  void read_items(std::string_view& in, std::string_view closing, int depth) {
    while (!take(in, closing)) {
      expect(items.empty() || take(in, ","));
      std::string name;
      if (closing == "}") expect(take(in, "\"")), name = read_text(in), expect(take(in, ":"));
      items.push_back(Json(in, depth + 1));
      items.back().key = std::move(name);
    }
  }
};

}  // namespace
