// Checks OpenAI messages and puts them in the form that templates expect.

#ifndef QUIRE_COORDINATOR_TEXT_CHAT_MESSAGES_H_
#define QUIRE_COORDINATOR_TEXT_CHAT_MESSAGES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/syntax.h"
#include "coordinator/text/jinja/value.h"

namespace quire {

// What a template expects of its messages.
struct MessageStyle {
  static MessageStyle Detect(std::string_view source, const jinja::Node& root);

  bool takes_parts = false;
  bool takes_strings = true;
  bool knows_developer_role = false;
};

struct PreparedMessages {
  jinja::Value messages;
  std::string final_text;  // The last text of the last message, unmarked.
};

// Appends `final_mark` to the last text of the last message.
absl::StatusOr<PreparedMessages> PrepareMessages(const jinja::Value& messages,
                                                 MessageStyle style,
                                                 std::string_view final_mark);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_CHAT_MESSAGES_H_
