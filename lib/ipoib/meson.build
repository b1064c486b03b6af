ipoib_sources = files(
  'control/ageing.cpp',
  'control/claims.cpp',
  'control/from_application.cpp',
  'control/from_fabric.cpp',
  'control/groups.cpp',
  'control/interface.cpp',
  'control/neighbours.cpp',
  'control/paths.cpp',
  'fast/inbound.cpp',
  'fast/lookups.cpp',
  'fast/outbound.cpp',
  'fast/tables.cpp',
  'partition.cpp',
  'wire/address.cpp',
  'wire/dhcp.cpp',
  'wire/nd.cpp',
  'wire/reports.cpp',
  'wire/steering.cpp',
)
ipoib_lib = static_library('ibpmd_ipoib', ipoib_sources,
  dependencies: [ib_dep, fmt_dep, threads_dep], pic: true, gnu_symbol_visibility: 'hidden')
ipoib_dep = declare_dependency(link_with: ipoib_lib, dependencies: [ib_dep, fmt_dep, threads_dep])
