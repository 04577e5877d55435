#include "coordinator/cli/client/client.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "coordinator/cli/client/connection.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

using Clock = std::chrono::steady_clock;

// A model's output must not drive the user's terminal.
void Show(std::string text, std::FILE* stream) {
  if (isatty(fileno(stream)) != 0) {
    std::erase_if(text, [](char c) {
      return absl::ascii_iscntrl(c) && c != '\n' && c != '\t';
    });
  }
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

absl::Status CheckText(std::string_view text) {
  return IsValidUtf8(text) ? absl::OkStatus()
                           : InvalidArgument("the text is not valid UTF-8");
}

v1::GenerateRequest NewRequest(const ClientFlags& flags) {
  v1::GenerateRequest request;
  request.set_model(flags.connection.model);
  v1::Sampling& sampling = *request.mutable_sampling();
  if (flags.temperature) sampling.set_temperature(*flags.temperature);
  if (flags.top_p) sampling.set_top_p(*flags.top_p);
  if (flags.top_k) sampling.set_top_k(*flags.top_k);
  if (flags.seed) sampling.set_seed(*flags.seed);
  v1::Stopping& stopping = *request.mutable_stopping();
  if (flags.max_tokens) stopping.set_max_tokens(*flags.max_tokens);
  for (const std::string& stop : flags.stop) stopping.add_stop_strings(stop);
  return request;
}

void ShowStats(const v1::Usage& usage, std::chrono::duration<double> first,
               std::chrono::duration<double> rest) {
  std::string text = absl::StrFormat(
      "%d prompt tokens (%d cached), first token in %.1f ms; %d generated",
      usage.prompt_tokens(), usage.cached_tokens(), 1e3 * first.count(),
      usage.completion_tokens());
  if (usage.completion_tokens() > 1 && rest.count() > 0) {
    absl::StrAppendFormat(&text, ", %.1f a second",
                          (usage.completion_tokens() - 1) / rest.count());
  }
  Show(text + "\n", stderr);
}

// Shows the reply as it comes, and returns its text.
absl::StatusOr<std::string> Stream(const InferenceConnection& connection,
                                   const v1::GenerateRequest& request,
                                   bool stats) {
  grpc::ClientContext context;
  connection.Authorize(context);
  const Clock::time_point start = Clock::now();
  const auto reader = connection.stub().Generate(&context, request);
  std::optional<Clock::time_point> first;
  Clock::time_point last;
  std::string text;
  v1::Usage usage;
  for (v1::GenerateResponse response; reader->Read(&response);) {
    last = Clock::now();
    if (!first) first = last;
    Show(response.reasoning(), stderr);
    Show(response.text(), stdout);
    text += response.text();
    if (response.has_usage()) usage = response.usage();
  }
  if (first) Show("\n", stdout);
  QUIRE_RETURN_IF_ERROR(connection.Explain(reader->Finish()));
  if (stats && first) ShowStats(usage, *first - start, last - *first);
  return text;
}

void AddMessage(v1::Chat& chat, const char* role, const std::string& content) {
  v1::ChatMessage& message = *chat.add_messages();
  message.set_role(role);
  message.set_content(content);
}

// A turn that fails leaves the conversation as it was.
absl::Status TakeTurn(const InferenceConnection& connection,
                      const std::string& message, bool stats,
                      v1::GenerateRequest& request) {
  QUIRE_RETURN_IF_ERROR(CheckText(message));
  v1::Chat& chat = *request.mutable_chat();
  AddMessage(chat, "user", message);
  const absl::StatusOr<std::string> reply = Stream(connection, request, stats);
  if (reply.ok()) {
    AddMessage(chat, "assistant", *reply);
  } else {
    chat.mutable_messages()->RemoveLast();
  }
  return reply.status();
}

}  // namespace

absl::Status RunGenerate(const ClientFlags& flags) {
  constexpr int32_t kDefaultMaxTokens = 256;
  QUIRE_ASSIGN_OR_RETURN(const auto connection,
                         InferenceConnection::Open(flags.connection));
  v1::GenerateRequest request = NewRequest(flags);
  request.mutable_stopping()->set_max_tokens(
      flags.max_tokens.value_or(kDefaultMaxTokens));
  if (flags.prompt) {
    request.set_text(*flags.prompt);
  } else {
    request.mutable_text()->assign(std::istreambuf_iterator<char>(std::cin),
                                   {});
    if (request.text().starts_with("\xEF\xBB\xBF"))
      request.mutable_text()->erase(0, 3);
  }
  QUIRE_RETURN_IF_ERROR(CheckText(request.text()));
  return Stream(connection, request, flags.stats).status();
}

absl::Status RunChat(const ClientFlags& flags) {
  QUIRE_ASSIGN_OR_RETURN(const auto connection,
                         InferenceConnection::Open(flags.connection));
  QUIRE_RETURN_IF_ERROR(CheckText(flags.system_prompt));
  v1::GenerateRequest opening = NewRequest(flags);
  opening.mutable_chat()->set_template_kwargs_json(flags.chat_template_kwargs);
  if (!flags.system_prompt.empty())
    AddMessage(*opening.mutable_chat(), "system", flags.system_prompt);
  v1::GenerateRequest request = opening;
  if (flags.prompt)
    return TakeTurn(connection, *flags.prompt, flags.stats, request);

  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) Show("/clear starts again, and Ctrl-D quits.\n", stderr);
  while (true) {
    if (interactive) Show("> ", stderr);
    std::string line;
    if (!std::getline(std::cin, line)) return absl::OkStatus();
    absl::StripTrailingAsciiWhitespace(&line);
    if (line == "/clear") {
      request = opening;
    } else if (!line.empty()) {
      absl::Status status = TakeTurn(connection, line, flags.stats, request);
      if (!status.ok() && !interactive) return status;
      if (!status.ok()) Show(Concat("quire: ", status.message(), "\n"), stderr);
    }
  }
}

}  // namespace quire
