# The Makefile's targets for a release. docs/contributing.md explains them.

ARCHES ?= x86_64 aarch64
FOREIGN_ARCHES = $(filter-out $(shell uname -m),$(ARCHES))
RUST_VERSION = $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: docs dist-tools dist dist-test emulated-test audit minimum-rust

docs:
	cargo run --locked --quiet -- manual >target/commands.md
	mv target/commands.md docs/commands.md

dist-tools:
	packaging/tools.sh linkers $(ARCHES)

dist dist-test: export PATH := $(PATH):$(CURDIR)/target/tools/helm/bin

dist:
	packaging/tools.sh helm
	packaging/build.sh $(ARCHES)
	packaging/pack.sh $(ARCHES)

dist-test: dist installed lab
	packaging/tools.sh tests
	LAB_DIST="$(CURDIR)/dist" PATH="$(CURDIR)/target/tools/tests/bin:$(CURDIR)/target/lab/promtool:$$PATH" \
		cargo test --locked --package netns-tests --test dist

emulated-test:
	scripts/setup-lab.sh qemu
	packaging/build.sh $(FOREIGN_ARCHES)
	packaging/emulated-test.sh $(FOREIGN_ARCHES)

audit:
	packaging/tools.sh audit
	target/tools/audit/bin/cargo-deny --locked check licenses bans sources
	target/tools/audit/bin/actionlint

minimum-rust:
	packaging/tools.sh rust $(RUST_VERSION)
	PATH="$(CURDIR)/target/tools/rust-$(RUST_VERSION)/bin:$$PATH" \
		cargo check --locked --target-dir target/minimum-rust --package cni-shim --package cni-shim-plugins
