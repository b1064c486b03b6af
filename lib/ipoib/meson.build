ipoib_sources = files(
  'address.cpp',
  'ageing.cpp',
  'claims.cpp',
  'dhcp.cpp',
  'from_application.cpp',
  'from_fabric.cpp',
  'groups.cpp',
  'inbound.cpp',
  'interface.cpp',
  'nd.cpp',
  'neighbours.cpp',
  'outbound.cpp',
  'partition.cpp',
  'paths.cpp',
  'reports.cpp',
  'tables.cpp',
)
ipoib_lib = static_library('ibpmd_ipoib', ipoib_sources,
  dependencies: [ib_dep, fmt_dep, threads_dep], pic: true, gnu_symbol_visibility: 'hidden')
ipoib_dep = declare_dependency(link_with: ipoib_lib, dependencies: [ib_dep, fmt_dep, threads_dep])
