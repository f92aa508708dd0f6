# SPDX-License-Identifier: MIT
# Installing, and Debian's packages. See docs/operations/install.md.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man
DOCDIR ?= $(DATADIR)/doc/berth
SYSCONFDIR ?= $(if $(filter /usr,$(PREFIX)),/etc,$(PREFIX)/etc)
UDEVDIR ?= $(PREFIX)/lib/udev
DKMSDIR ?= /usr/src
# Empty where the loader looks by itself. Elsewhere it is relative, so that the prefix can be moved.
RUNPATH ?= $(if $(filter /usr,$(PREFIX)),,$$ORIGIN/$(shell realpath -ms --relative-to=$(BINDIR) $(LIBDIR)))
LDCONFIG ?= /sbin/ldconfig

.PHONY: man install uninstall install-dkms uninstall-dkms deb

PUBLIC_HEADERS := include/berth.h $(wildcard include/berth/*.h)
UAPI_HEADER := include/uapi/linux/berth.h

PAGES := README.md $(wildcard docs/*.md docs/*/*.md)

# Files that are copied as they are, as SOURCE:DESTINATION.
COPIES = $(foreach file,$(PUBLIC_HEADERS),$(file):$(file:include/%=$(INCLUDEDIR)/%)) \
	$(foreach file,$(wildcard docs/*.svg docs/internals/*.svg docs/hosts/* docs/containers/*),$(file):$(file:docs/%=$(DOCDIR)/%)) \
	$(foreach file,$(wildcard selftests/examples/*.c selftests/examples/*.py),$(file):$(file:selftests/%=$(DOCDIR)/%)) \
	$(UAPI_HEADER):$(INCLUDEDIR)/linux/berth.h \
	$(O)/lib/libberth.a:$(LIBDIR)/libberth.a \
	$(O)/lib/$(SONAME):$(LIBDIR)/libberth.so.$(VERSION) \
	tools/completion/berth.bash:$(DATADIR)/bash-completion/completions/berth \
	tools/completion/berth.zsh:$(DATADIR)/zsh/site-functions/_berth \
	tools/system/70-berth.rules:$(UDEVDIR)/rules.d/70-berth.rules \
	tools/system/sysusers.conf:$(PREFIX)/lib/sysusers.d/berth.conf \
	tools/system/cdi.yaml:$(SYSCONFDIR)/cdi/berth.yaml

DKMS_SOURCE = $(DKMSDIR)/berth-$(VERSION)
DKMS_COPIES = $(foreach file,Kbuild $(wildcard kmod/*.[ch]) $(UAPI_HEADER) include/berth/core.h,$(file):$(DKMS_SOURCE)/$(file)) \
	tools/system/modules-load.conf:$(PREFIX)/lib/modules-load.d/berth.conf

copy = for pair in $1; do install -Dm 644 "$${pair%%:*}" "$(DESTDIR)$${pair\#*:}" || exit; done
remove = for pair in $1; do rm -f "$(DESTDIR)$${pair\#*:}" || exit; done
# Only the folders that are berth's own, and only if nothing else has been put there.
prune = for folder in $1; do ! test -d "$(DESTDIR)$$folder" || find "$(DESTDIR)$$folder" -type d -empty -delete; done
in_prefix = $(patsubst $(PREFIX)/%,$${prefix}/%,$1)
fill_in = sed -e 's|@VERSION@|$(VERSION)|' -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(call in_prefix,$(LIBDIR))|' \
	-e 's|@INCLUDEDIR@|$(call in_prefix,$(INCLUDEDIR))|' $1 | install -Dm 644 /dev/stdin "$(DESTDIR)$2"
# The manual's links follow their files. One to a file that is not installed is left as text.
relink = sed -E -e 's,\]\((\.\./)?(\.\./)?(selftests/(examples)|(README)),](\2\4\5,g; s|\]\(docs/|](|g' \
	-e 's,\[([^]]*)\]\(((\.\./)+(selftests|tools)/|LICENSE)[^)]*\),\1,g; s|include/uapi/(linux/berth.h\))|include/\1|g' \
	-e 's|\]\((\.\./)?(\.\./)?include/|](\2$(shell realpath -ms --relative-to=$(DOCDIR) $(INCLUDEDIR))/|g'
with_runpath = $(if $(RUNPATH),-Xlinker -rpath -Xlinker '$1')
# The loader finds /usr/local/lib only through its cache.
refresh_loader = $(if $(DESTDIR),,if test -w /etc && $(LDCONFIG) -NXv 2>/dev/null | grep -q '^$(LIBDIR):'; then $(LDCONFIG); fi)

ifneq ($(filter install uninstall install-dkms uninstall-dkms,$(MAKECMDGOALS)),)
PLACES := PREFIX BINDIR LIBDIR INCLUDEDIR DATADIR MANDIR DOCDIR SYSCONFDIR UDEVDIR DKMSDIR
# The shell, sed or make would act on these, and a list of folders cannot hold a colon.
UNSAFE := & | ; < > ( ) ' " ` $$ \ * ? [ \# % :
$(foreach name,$(PLACES), \
	$(if $(and $(filter /%,$($(name))),$(filter 1,$(words $($(name))))),, \
		$(error $(name) must be an absolute path without spaces, not "$($(name))")) \
	$(foreach mark,$(UNSAFE),$(if $(findstring $(mark),$($(name))), \
		$(error $(name) must be a path without $(mark), not "$($(name))"))))
# PREFIX comes first, so that /usr/ has the defaults of /usr.
$(foreach name,$(PLACES),$(eval override $(name) := $(abspath $($(name)))))
endif

man: $(O)/man/made

$(O)/man/made: $(O)/bin/berth $(PUBLIC_HEADERS) $(UAPI_HEADER) $(wildcard docs/man/*)
	$(call say,MAN) docs/man/make-pages.sh $< $(@D) && touch $@

# After "make" it writes nothing in $(O), where root's files would be in the user's way.
install: all
	@echo "  INSTALL $(DESTDIR)$(PREFIX)"
	@$(call copy,$(COPIES))
	@for page in $(PAGES); do $(relink) $$page | install -Dm 644 /dev/stdin "$(DESTDIR)$(DOCDIR)/$${page#docs/}" || exit; done
	@$(call fill_in,lib/berth.pc.in,$(LIBDIR)/pkgconfig/berth.pc)
	@install -d "$(DESTDIR)$(BINDIR)" $(foreach section,1 3 4,"$(DESTDIR)$(MANDIR)/man$(section)")
	@umask 022 && $(LINK_TOOL) $(call with_runpath,$(RUNPATH)) -o "$(DESTDIR)$(BINDIR)/berth"
	@umask 022 && $(LINK_TVM) $(call with_runpath,$$ORIGIN) -o "$(DESTDIR)$(LIBDIR)/libberth-tvm.so.$(VERSION)"
	@cd "$(DESTDIR)$(LIBDIR)" && for name in libberth.so libberth-tvm.so; do \
		chmod 755 $$name.$(VERSION) && ln -sf $$name.$(VERSION) $$name.$(SOVERSION) && \
		ln -sf $$name.$(SOVERSION) $$name || exit; \
	done
	@pages=$$(mktemp -d) && trap 'rm -rf "$$pages"' EXIT && docs/man/make-pages.sh $(O)/bin/berth "$$pages/man" && \
	for page in "$$pages"/man/man?/*; do \
		to="$(DESTDIR)$(MANDIR)/$${page#"$$pages"/man/}"; \
		if test -L "$$page"; then cp -P "$$page" "$$to"; \
		else sed 's|@DOCDIR@|$(DOCDIR)|' "$$page" | install -m 644 /dev/stdin "$$to"; fi || exit; \
	done
	@$(refresh_loader)

uninstall:
	@$(call remove,$(COPIES) $(addprefix :$(DOCDIR)/,$(PAGES:docs/%=%)) :$(BINDIR)/berth :$(LIBDIR)/pkgconfig/berth.pc \
		$(foreach name,libberth libberth-tvm,$(addprefix :$(LIBDIR)/$(name),.so .so.$(SOVERSION) .so.$(VERSION))))
	@rm -f "$(DESTDIR)$(MANDIR)"/man[134]/berth.? "$(DESTDIR)$(MANDIR)"/man[13]/berth[-_]*.?
	@$(call prune,$(INCLUDEDIR)/berth $(DOCDIR))
	@$(refresh_loader)

install-dkms:
	@echo "  INSTALL $(DESTDIR)$(DKMS_SOURCE)"
	@$(call copy,$(DKMS_COPIES))
	@$(call fill_in,tools/system/dkms.conf.in,$(DKMS_SOURCE)/dkms.conf)

uninstall-dkms:
	@$(call remove,$(DKMS_COPIES) :$(DKMS_SOURCE)/dkms.conf)
	@$(call prune,$(DKMS_SOURCE))

# dpkg-buildpackage writes in its tree and beside it, so it is given a copy.
deb:
	@rm -rf $(O)/deb && mkdir -p $(O)/deb/berth
	@cp -a Kbuild Makefile README.md LICENSE pyproject.toml kmod lib include tools selftests docs debian .ci $(O)/deb/berth
	@cd $(O)/deb/berth && env -u MAKEFLAGS -u MAKELEVEL -u O dpkg-buildpackage --no-sign
	@rm -rf $(O)/deb/berth
	@ls $(O)/deb/*.deb
