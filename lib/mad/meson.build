mad_dep = declare_dependency(dependencies: ib_dep)
