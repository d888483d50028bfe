// Reads the part of MessagePack that a code object's metadata uses.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fault.h"
#include "numbers.h"

namespace rdna3 {

class Message {
 public:
  // Takes one value from the front of `bytes`.
  explicit Message(std::string_view& bytes) {
    const u64 tag = take_integer(bytes, 1);
    if (tag < 0x80) {
      integer = tag;
    } else if (tag < 0x90) {
      take_items(bytes, 2 * (tag - 0x80));
    } else if (tag < 0xa0) {
      take_items(bytes, tag - 0x90);
    } else if (tag < 0xc0) {
      text = take(bytes, tag - 0xa0);
    } else if (tag == 0xc2 || tag == 0xc3) {
      integer = tag - 0xc2;
    } else if (tag >= 0xcc && tag <= 0xcf) {
      integer = take_integer(bytes, 1 << (tag - 0xcc));
    } else if (tag >= 0xd9 && tag <= 0xdb) {
      text = take(bytes, take_integer(bytes, 1 << (tag - 0xd9)));
    } else if (tag == 0xdc || tag == 0xde) {
      take_items(bytes, (tag == 0xde ? 2 : 1) * take_integer(bytes, 2));
    } else {
      throw Fault(format("unknown MessagePack tag %#lx in the code object's metadata", tag));
    }
  }

  // A map's value. One that is absent reads as empty, and as 0.
  const Message& operator[](std::string_view key) const {
    static const Message absent;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return items[i + 1];
    }
    return absent;
  }

  u64 integer = 0;
  std::string text;
  std::vector<Message> items;  // An array's, or a map's keys and values in turn.

 private:
  Message() = default;

  static std::string_view take(std::string_view& bytes, size_t count) {
    if (count > bytes.size()) throw Fault("the code object's metadata is cut short");
    const std::string_view front = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return front;
  }

  static u64 take_integer(std::string_view& bytes, size_t count) {
    u64 value = 0;
    for (const char byte : take(bytes, count)) value = value << 8 | u8(byte);
    return value;
  }

  void take_items(std::string_view& bytes, size_t count) {
    while (count-- > 0) items.push_back(Message(bytes));
  }
};

}  // namespace rdna3
