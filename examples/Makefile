# Builds the examples against an installed ibpmd, into the current folder:
#   make -f /usr/share/ibpmd/examples/Makefile
VPATH := $(dir $(lastword $(MAKEFILE_LIST)))
PKG_CONFIG ?= pkg-config
CFLAGS ?= -O2 -Wall
CXXFLAGS ?= -O2 -Wall

DPDK_EXAMPLES := udp_echo pipeline recovery
# So that they run when ibpmd is under a prefix that the loader does not search.
RPATH := -Wl,-rpath,$(shell $(PKG_CONFIG) --variable=libdir ibpmd)

.PHONY: all clean
all: $(DPDK_EXAMPLES) sa_query

$(DPDK_EXAMPLES): %: %.c example.h
	$(CC) -D_GNU_SOURCE $(CFLAGS) $< -o $@ $(LDFLAGS) $(RPATH) \
		$(shell $(PKG_CONFIG) --cflags --libs ibpmd)

sa_query: sa_query.cpp
	$(CXX) -std=c++20 $(CXXFLAGS) $< -o $@ $(LDFLAGS) $(RPATH) \
		$(shell $(PKG_CONFIG) --cflags --libs ibpmd-mad)

clean:
	$(RM) $(DPDK_EXAMPLES) sa_query
