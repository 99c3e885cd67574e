# The files are final: rpmbuild must not strip or recompile them, or scan them for dependencies.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: nodepw-agent
Version: @VERSION@
Release: 1
Summary: Keeps an RKE2 or K3s node's password, id and name the same
License: @LICENCE@
AutoReqProv: no
Requires: libc.so.6(GLIBC_2.17)(64bit), libgcc_s.so.1()(64bit)
Requires(posttrans): coreutils

%description
A hook that runs before the agent and carries the node's identity through
reboots and re-imaging. It brings its own Python and libraries, whose
licences are listed in /usr/lib/nodepw-agent/COMPONENTS.tsv.

%install
cp -a "%{staged}/usr" "%{buildroot}/"

# Not in the post script, which an upgrade runs while the old version's files are still there.
%posttrans
@AFTER_INSTALL@

%postun
@AFTER_REMOVE@

%files
%defattr(-,root,root,-)
/usr/bin/nodepw-agent
/usr/lib/nodepw-agent
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/nodepw-agent
%doc /usr/share/doc/nodepw-agent
%license /usr/share/licenses/nodepw-agent
/usr/share/man/man1/nodepw-agent.1.gz
