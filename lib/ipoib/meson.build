ipoib_sources = files(
  'address.cpp',
)
ipoib_lib = static_library('ibpmd_ipoib', ipoib_sources,
  dependencies: [ib_dep, fmt_dep, threads_dep], pic: true, gnu_symbol_visibility: 'hidden')
ipoib_dep = declare_dependency(link_with: ipoib_lib, dependencies: [ib_dep, fmt_dep, threads_dep])
