#include <utility>

#include "common/status.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/text/utf8.h"
#include "quire/v1/admin.grpc.pb.h"

namespace quire {
namespace {

using Call = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

v1::AdapterType ToProto(AdapterKind kind) {
  if (kind == AdapterKind::kLora) return v1::ADAPTER_TYPE_LORA;
  return kind == AdapterKind::kPrefix ? v1::ADAPTER_TYPE_PREFIX
                                      : v1::ADAPTER_TYPE_PROMPT;
}

void Fill(const AdapterInfo& info, const AdapterStats& stats,
          v1::Adapter& adapter) {
  adapter.set_name(info.name);
  if (info.kind) adapter.set_type(ToProto(*info.kind));
  adapter.set_path(RepairUtf8(info.path));
  adapter.set_digest(info.digest);
  adapter.set_num_virtual_tokens(info.num_virtual_tokens);
  adapter.set_num_bytes(info.num_bytes);
  adapter.set_in_host_memory(info.in_host_memory);
  adapter.set_active(stats.active_digests.contains(info.digest));
  adapter.set_pinned(info.pinned);
}

class AdminService final : public v1::Admin::CallbackService {
 public:
  explicit AdminService(ServiceContext& service)
      : service_(service),
        frontend_(service.frontend),
        registry_(frontend_.adapters()) {}

  Reactor* LoadAdapter(Call* call, const v1::LoadAdapterRequest* request,
                       v1::LoadAdapterResponse* response) override {
    return Answer(call, request->ByteSizeLong(), [=, this]() -> absl::Status {
      QUIRE_ASSIGN_OR_RETURN(const AdapterInfo info, Load(*request));
      Fill(info, frontend_.engine().Adapters(), *response->mutable_adapter());
      return absl::OkStatus();
    });
  }

  Reactor* ListAdapters(Call* call, const v1::ListAdaptersRequest* /*request*/,
                        v1::ListAdaptersResponse* response) override {
    return Answer(call, 0, [=, this] {
      const AdapterStats stats = frontend_.engine().Adapters();
      for (const AdapterInfo& info : registry_.List()) {
        Fill(info, stats, *response->add_adapters());
      }
      return absl::OkStatus();
    });
  }

  Reactor* PinAdapter(Call* call, const v1::PinAdapterRequest* request,
                      v1::PinAdapterResponse* /*response*/) override {
    return Change(call, &AdapterRegistry::Pin, request->name());
  }

  Reactor* UnpinAdapter(Call* call, const v1::UnpinAdapterRequest* request,
                        v1::UnpinAdapterResponse* /*response*/) override {
    return Change(call, &AdapterRegistry::Unpin, request->name());
  }

  Reactor* ActivateAdapter(Call* call,
                           const v1::ActivateAdapterRequest* request,
                           v1::ActivateAdapterResponse* /*response*/) override {
    return Change(call, &AdapterRegistry::Activate, request->name());
  }

  Reactor* DeactivateAdapter(
      Call* call, const v1::DeactivateAdapterRequest* request,
      v1::DeactivateAdapterResponse* /*response*/) override {
    return Change(call, &AdapterRegistry::Deactivate, request->name());
  }

  Reactor* RemoveAdapter(Call* call, const v1::RemoveAdapterRequest* request,
                         v1::RemoveAdapterResponse* /*response*/) override {
    return Change(call, &AdapterRegistry::Remove, request->name());
  }

  Reactor* RemoveAllAdapters(Call* call,
                             const v1::RemoveAllAdaptersRequest* /*request*/,
                             v1::RemoveAllAdaptersResponse* response) override {
    return Answer(call, 0, [=, this] {
      response->set_num_removed(registry_.RemoveAll());
      return absl::OkStatus();
    });
  }

 private:
  absl::StatusOr<AdapterInfo> Load(const v1::LoadAdapterRequest& request) {
    QUIRE_RETURN_IF_ERROR(frontend_.CheckAdapterName(request.name()));
    const LoadOptions how{.replace = request.replace()};
    if (request.has_path()) {
      return registry_.LoadFolder(request.name(), request.path(), how);
    }
    if (!request.has_upload()) {
      return InvalidArgument("source: give a path or an upload");
    }
    const v1::AdapterUpload& files = request.upload();
    return registry_.Upload(request.name(), {files.config(), files.weights()},
                            how);
  }

  Reactor* Change(Call* call,
                  absl::Status (AdapterRegistry::*change)(std::string_view),
                  const std::string& name) {
    return Answer(call, name.size(),
                  [this, change, &name] { return (registry_.*change)(name); });
  }

  Reactor* Answer(Call* call, size_t request_bytes,
                  std::function<absl::Status()> answer) {
    absl::Status admitted =
        frontend_.AuthenticateAdmin(FindMetadata(*call, "authorization"));
    if (admitted.ok()) admitted = frontend_.CheckStarted();
    return AnswerUnary(service_, call, admitted, request_bytes,
                       std::move(answer));
  }

  ServiceContext& service_;
  const Frontend& frontend_;
  AdapterRegistry& registry_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(ServiceContext& service) {
  return std::make_unique<AdminService>(service);
}

}  // namespace quire
