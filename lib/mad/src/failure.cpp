#include "failure.hpp"

#include <fmt/core.h>

#include <cerrno>

#include "ibpmd/mad/attributes.hpp"
#include "wire.hpp"

namespace ibpmd::mad {
namespace {

struct AttributeName {
  Class mgmt_class;
  std::uint16_t id;
  std::string_view name;
};

constexpr auto kAttributeNames = std::to_array<AttributeName>({
    {Class::kSmp, NodeDescription::kId, "NodeDescription"},
    {Class::kSmp, NodeInfo::kId, "NodeInfo"},
    {Class::kSmp, SwitchInfo::kId, "SwitchInfo"},
    {Class::kSmp, PortInfo::kId, "PortInfo"},
    {Class::kSmp, PKeyTable::kId, "PKeyTable"},
    {Class::kSmp, LinearForwardingTable::kId, "LinearForwardingTable"},
    {Class::kSmp, SmInfo::kId, "SMInfo"},
    {Class::kSa, ClassPortInfo::kId, "ClassPortInfo"},
    {Class::kSa, InformInfo::kId, "InformInfo"},
    {Class::kSa, NodeRecord::kId, "NodeRecord"},
    {Class::kSa, PortInfoRecord::kId, "PortInfoRecord"},
    {Class::kSa, LinkRecord::kId, "LinkRecord"},
    {Class::kSa, ServiceRecord::kId, "ServiceRecord"},
    {Class::kSa, PKeyTableRecord::kId, "PKeyTableRecord"},
    {Class::kSa, PathRecord::kId, "PathRecord"},
    {Class::kSa, McMemberRecord::kId, "MCMemberRecord"},
    {Class::kPerf, ClassPortInfo::kId, "ClassPortInfo"},
    {Class::kPerf, PortCounters::kId, "PortCounters"},
    {Class::kPerf, PortCountersExtended::kId, "PortCountersExtended"},
});

std::string attribute_name(const Request& request) {
  const Class mgmt_class = is_smp(request.mgmt_class) ? Class::kSmp : request.mgmt_class;
  for (const AttributeName& known : kAttributeNames) {
    if (known.mgmt_class == mgmt_class && known.id == request.attribute) {
      return std::string{known.name};
    }
  }
  return fmt::format("class {:#04x}, attribute {:#06x}", raw(request.mgmt_class),
                     request.attribute);
}

std::string method_name(Method method) {
  switch (method) {
    case Method::kGet:
      return "Get";
    case Method::kSet:
      return "Set";
    case Method::kSend:
      return "Send";
    case Method::kReport:
      return "Report";
    case Method::kGetTable:
      return "GetTable";
    case Method::kDelete:
      return "Delete";
  }
  return fmt::format("Method {:#04x}", raw(method));
}

std::string destination_name(const Request& request, Lid sa) {
  if (request.mgmt_class == Class::kDirectedSmp) {
    std::string name = " to route 0";
    for (const std::uint8_t port : request.route) name += fmt::format(",{}", port);
    return name;
  }
  if (request.to) return fmt::format(" to LID {}", raw(request.to->lid));
  if (request.mgmt_class != Class::kSa) return "";
  return sa == Lid{0} ? " to the SA" : fmt::format(" to the SA at LID {}", raw(sa));
}

std::string_view status_meaning(Class mgmt_class, std::uint16_t status) {
  switch (status & 0x1c) {
    case 0x04:
      return "the class or its version is not supported";
    case 0x08:
      return "the method is not supported";
    case 0x0c:
      return "the attribute is not supported with this method";
    case 0x1c:
      return "a field or the modifier has an invalid value";
    default:
      break;
  }
  switch (mgmt_class == Class::kSa ? status & 0xff00 : 0) {
    case kSaNoResources:
      return "the SA is out of resources, such as multicast LIDs";
    case kSaInvalidRequest:
      return "the SA finds the request invalid";
    case kSaNoRecords:
      return "no record matches";
    case kSaTooManyRecords:
      return "more than one record matches";
    case kSaInvalidGid:
      return "a GID is invalid";
    case kSaTooFewComponents:
      return "too few components, as when a group does not exist";
    case kSaDenied:
      return "the SA denies the request";
    default:
      return "refused";
  }
}

int errno_of(const Failure& failure) {
  switch (failure.kind) {
    case Failure::Kind::kTimeout:
      return ETIMEDOUT;
    case Failure::Kind::kCancelled:
      return ECANCELED;
    case Failure::Kind::kRefused:
      return failure.status == kSaNoRecords ? ENOENT : EREMOTEIO;
    case Failure::Kind::kBusy:
      return EBUSY;
    case Failure::Kind::kOverloaded:
      return ENOBUFS;
    case Failure::Kind::kInvalid:
      return EINVAL;
    case Failure::Kind::kMalformed:
      return EBADMSG;
    case Failure::Kind::kTooLarge:
      return EMSGSIZE;
    case Failure::Kind::kAborted:
      return ECONNABORTED;
    case Failure::Kind::kTransport:
      break;
  }
  return EIO;
}

}  // namespace

Failure failure_of(const Request& request, Lid sa, Failure::Kind kind, std::string_view cause,
                   std::uint16_t status) {
  return {kind, status,
          fmt::format("{}({}){}: {}", method_name(request.method), attribute_name(request),
                      destination_name(request, sa), cause)};
}

std::string explain_status(Class mgmt_class, std::uint16_t status) {
  return fmt::format("{} (status {:#06x})", status_meaning(mgmt_class, status), status);
}

Error to_error(const Failure& failure) { return {errno_of(failure), failure.message}; }

}  // namespace ibpmd::mad
