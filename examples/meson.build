# Built here to keep them free of warnings. Users build them with the Makefile.
example_sources = files('Makefile', 'example.h', 'sa_query.cpp')
foreach name : ['pipeline', 'recovery', 'udp_echo']
  example_sources += files(name + '.c')
  executable(name, name + '.c', c_args: '-D_GNU_SOURCE', dependencies: net_ib_dep,
    build_by_default: not meson.is_subproject())
endforeach
executable('sa_query', 'sa_query.cpp', dependencies: mad_shared_dep,
  build_by_default: not meson.is_subproject())

install_data(example_sources, install_dir: get_option('datadir') / 'ibpmd' / 'examples')
install_subdir(meson.project_source_root() / 'config', install_dir: get_option('datadir') / 'ibpmd')
