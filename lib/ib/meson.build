ib_dep = declare_dependency(dependencies: base_dep)
install_headers('text.hpp', 'types.hpp', subdir: 'ibpmd/ib')
