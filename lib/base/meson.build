base_dep = declare_dependency(include_directories: ibpmd_include)
install_headers('bytes.hpp', 'result.hpp', 'time.hpp', subdir: 'ibpmd/base')
