#include <span>
#include <string>

#include "common/status.h"
#include "common/version.h"
#include "coordinator/api/grpc/inference_request.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/api/validation.h"
#include "quire/v1/inference.grpc.pb.h"

namespace quire {
namespace {

using google::protobuf::RepeatedPtrField;

v1::FinishReason ToProtoReason(const ChoiceDelta& delta) {
  switch (delta.finish_reason) {
    case FinishReason::kStop:
      return delta.stopped_for_tools ? v1::FINISH_REASON_TOOL_CALLS
                                     : v1::FINISH_REASON_STOP;
    case FinishReason::kLength:
      return v1::FINISH_REASON_LENGTH;
    case FinishReason::kAbort:
      return v1::FINISH_REASON_ABORT;
    case FinishReason::kNone:
      break;
  }
  return v1::FINISH_REASON_UNSPECIFIED;
}

// Fills the responses of one request, streamed or not.
class Formatter {
 public:
  Formatter(const Tokenizer& tokenizer, const v1::OutputOptions& options)
      : tokenizer_(tokenizer),
        prompt_token_ids_(options.prompt_token_ids()),
        prompt_logprobs_(options.has_prompt_logprobs()) {}

  void operator()(const GenerationReader& generation, ChoiceDelta& delta,
                  std::deque<v1::GenerateResponse>& responses) {
    v1::GenerateResponse& response = responses.emplace_back();
    FillChoice(delta, response);
    FillRequest(generation, delta, response);
  }

  void operator()(const GenerationReader& generation, ChoiceDelta& delta,
                  v1::GenerateUnaryResponse& response) {
    FillChoice(delta, *response.add_choices());
    FillRequest(generation, delta, response);
  }

 private:
  void FillToken(TokenLogprob entry, v1::TokenLogprob& proto) const {
    proto.set_id(entry.token);
    proto.set_logprob(entry.logprob);
    proto.set_piece(std::string(tokenizer_.TokenBytes(entry.token)));
  }

  void FillLogprobs(std::span<const PositionLogprobs> positions,
                    RepeatedPtrField<v1::PositionLogprobs>& protos) const {
    for (const PositionLogprobs& position : positions) {
      v1::PositionLogprobs& proto = *protos.Add();
      FillToken(position.chosen, *proto.mutable_token());
      proto.set_rank(position.rank);
      for (const TokenLogprob entry : position.top) {
        FillToken(entry, *proto.add_top());
      }
    }
  }

  template <typename Proto>
  void FillChoice(ChoiceDelta& delta, Proto& proto) const {
    proto.set_index(delta.index);
    proto.set_text(std::move(delta.text));
    proto.mutable_token_ids()->Add(delta.tokens.begin(), delta.tokens.end());
    FillLogprobs(delta.logprobs, *proto.mutable_logprobs());
    if (!delta.reasoning.empty()) proto.set_reasoning(delta.reasoning);
    for (const auto& [id, call] : delta.tool_calls) {
      v1::ToolCall& entry = *proto.add_tool_calls();
      entry.set_index(call.index);
      entry.set_id(id);
      entry.set_name(call.name);
      entry.set_arguments_json(call.arguments);
    }
    proto.set_finish_reason(ToProtoReason(delta));
    if (delta.stop_string) {
      proto.mutable_matched_stop()->set_text(*delta.stop_string);
    } else if (delta.stop_token) {
      proto.mutable_matched_stop()->set_token_id(*delta.stop_token);
    }
  }

  template <typename Proto>
  void FillRequest(const GenerationReader& generation, const ChoiceDelta& delta,
                   Proto& proto) {
    if (delta.finish_reason != FinishReason::kNone) {
      const Usage& usage = generation.usage();
      proto.mutable_usage()->set_prompt_tokens(usage.prompt_tokens);
      proto.mutable_usage()->set_completion_tokens(usage.completion_tokens);
      proto.mutable_usage()->set_cached_tokens(usage.cached_tokens);
    }
    if (std::exchange(introduced_, true)) return;
    proto.set_request_id(generation.settings().id);
    const GenerationReader::PromptInfo& prompt = generation.prompt_of(0);
    if (prompt_token_ids_) {
      proto.mutable_prompt()->mutable_token_ids()->Add(prompt.tokens.begin(),
                                                       prompt.tokens.end());
    }
    if (prompt_logprobs_) {
      FillLogprobs(prompt.output.logprobs,
                   *proto.mutable_prompt()->mutable_logprobs());
    }
  }

  const Tokenizer& tokenizer_;
  bool prompt_token_ids_;
  bool prompt_logprobs_;
  bool introduced_ = false;
};

void FillDefaults(const SamplingParams& sampling, v1::Sampling& proto) {
  proto.set_temperature(sampling.temperature);
  proto.set_top_k(sampling.top_k);
  proto.set_top_p(sampling.top_p);
  proto.set_min_p(sampling.min_p);
  proto.set_repetition_penalty(sampling.repetition_penalty);
  proto.set_frequency_penalty(sampling.frequency_penalty);
  proto.set_presence_penalty(sampling.presence_penalty);
  proto.set_n(1);
}

absl::Status FillModelInfo(const Frontend& frontend,
                           v1::GetModelInfoResponse& info) {
  const FrontendOptions& options = frontend.options();
  for (const std::string& name : options.served_model_names) {
    info.add_served_model_names(name);
  }
  info.set_source(options.model_source);
  info.set_model_type(frontend.model().model_type);
  info.set_vocab_size(frontend.model().vocab_size);
  for (const int32_t id : frontend.eos_tokens()) info.add_eos_token_ids(id);
  QUIRE_ASSIGN_OR_RETURN(const SamplingParams sampling,
                         ResolveSampling({}, frontend.defaults().sampling));
  FillDefaults(sampling, *info.mutable_default_sampling());
  info.set_block_size(frontend.scheduler().block_size);
  info.set_server_version(kVersion);

  v1::Capabilities& capabilities = *info.mutable_capabilities();
  capabilities.set_chat(!frontend.chat_template().empty());
  capabilities.set_tool_calls(frontend.reply_format().tool_calls !=
                              ToolCallFormat::kNone);
  capabilities.set_reasoning(frontend.reply_format().reasoning);

  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_model_len(frontend.scheduler().max_model_len);
  limits.set_max_choices(kMaxChoices);
  limits.set_max_logprobs(kMaxTopLogprobs);
  limits.set_max_logit_biases(kMaxLogitBiases);
  limits.set_max_stop_strings(kMaxStopStrings);
  limits.set_max_stop_token_ids(MaxStopTokenIds(frontend.defaults()));
  limits.set_max_request_bytes(options.max_request_bytes);
  return absl::OkStatus();
}

class InferenceService final : public v1::Inference::CallbackService {
 public:
  explicit InferenceService(ServiceContext& service)
      : service_(service), frontend_(service.frontend) {}

  grpc::ServerWriteReactor<v1::GenerateResponse>* Generate(
      grpc::CallbackServerContext* context,
      const v1::GenerateRequest* request) override {
    const auto call =
        std::make_shared<StreamingCall<v1::GenerateResponse, Formatter>>(
            Formatter(frontend_.tokenizer(), request->output()));
    call->Start(service_, *context, request->ByteSizeLong(),
                [request] { return FromProto(*request, /*stream=*/true); });
    return call.get();
  }

  grpc::ServerUnaryReactor* GenerateUnary(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request,
      v1::GenerateUnaryResponse* response) override {
    const auto call = std::make_shared<UnaryCall>(
        [response,
         format = Formatter(frontend_.tokenizer(), request->output())](
            const GenerationReader& generation, ChoiceDelta& delta) mutable {
          format(generation, delta, *response);
        });
    call->Start(service_, *context, request->ByteSizeLong(),
                [request] { return FromProto(*request, /*stream=*/false); });
    return call.get();
  }

  grpc::ServerUnaryReactor* Abort(grpc::CallbackServerContext* context,
                                  const v1::AbortRequest* request,
                                  v1::AbortResponse* response) override {
    return AnswerUnary(service_, context, request->ByteSizeLong(), [=, this] {
      int aborted = 0;
      for (const std::string& id : request->request_ids()) {
        aborted += frontend_.engine().Abort(id);
      }
      response->set_num_aborted(aborted);
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return AnswerUnary(
        service_, context, request->ByteSizeLong(),
        [=, this]() -> absl::Status {
          QUIRE_ASSIGN_OR_RETURN(const auto parsed, FromProto(*request));
          QUIRE_ASSIGN_OR_RETURN(const auto ids, frontend_.Tokenize(parsed));
          response->mutable_token_ids()->Add(ids.begin(), ids.end());
          return absl::OkStatus();
        });
  }

  grpc::ServerUnaryReactor* Detokenize(
      grpc::CallbackServerContext* context,
      const v1::DetokenizeRequest* request,
      v1::DetokenizeResponse* response) override {
    return AnswerUnary(
        service_, context, request->ByteSizeLong(),
        [=, this]() -> absl::Status {
          const auto& ids = request->token_ids();
          QUIRE_ASSIGN_OR_RETURN(
              *response->mutable_text(),
              frontend_.Detokenize(
                  {.model = request->model(),
                   .tokens = {ids.begin(), ids.end()},
                   .skip_special_tokens = request->skip_special_tokens(),
                   .tokens_field = "token_ids"}));
          return absl::OkStatus();
        });
  }

  grpc::ServerUnaryReactor* GetModelInfo(
      grpc::CallbackServerContext* context,
      const v1::GetModelInfoRequest* /*request*/,
      v1::GetModelInfoResponse* response) override {
    return AnswerUnary(service_, context, 0, [=, this] {
      return FillModelInfo(frontend_, *response);
    });
  }

 private:
  ServiceContext& service_;
  const Frontend& frontend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(ServiceContext& service) {
  return std::make_unique<InferenceService>(service);
}

}  // namespace quire
