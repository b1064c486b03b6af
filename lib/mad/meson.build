umad_dep = dependency('libibumad')
mad_sources = files(
  'src/attributes.cpp',
  'src/client.cpp',
  'src/codec.cpp',
  'src/diagnosis.cpp',
  'src/engine.cpp',
  'src/failure.cpp',
  'src/keeper.cpp',
  'src/local_port.cpp',
  'src/rmpp.cpp',
  'src/sa.cpp',
  'src/scheduler.cpp',
  'src/server.cpp',
  'src/transaction.cpp',
  'src/umad.cpp',
  'src/wire.cpp',
)
mad_exports = files('src/exports.map')

# nodelete: a Client's thread may outlive it, and so must the code that the thread runs.
mad_libraries = both_libraries('ibpmd-mad', mad_sources,
  dependencies: [ib_dep, fmt_dep, threads_dep, umad_dep],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'src/exports.map',
              '-Wl,-z,nodelete'],
  link_depends: mad_exports,
  version: meson.project_version(),
  install: true)

# Our own programs and the driver carry the library inside, so they load from anywhere.
mad_dep = declare_dependency(link_with: mad_libraries.get_static_lib(),
  dependencies: [ib_dep, fmt_dep, threads_dep, umad_dep])
mad_shared_dep = declare_dependency(link_with: mad_libraries.get_shared_lib(), dependencies: ib_dep)
meson.override_dependency('ibpmd-mad', mad_shared_dep)

install_headers('attributes.hpp', 'client.hpp', 'diagnosis.hpp', 'engine.hpp', 'message.hpp',
  'perf.hpp', 'sa.hpp', 'smp.hpp', 'transport.hpp', 'umad.hpp', subdir: 'ibpmd/mad')
import('pkgconfig').generate(mad_libraries,
  description: 'InfiniBand management datagrams: SA, SMP and performance clients')
