name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      # Debian 12, which the real parts are chosen for, with micromamba.
      image: mambaorg/micromamba:debian12-slim
      # The tests mount loop devices and overlays, and an overlay cannot lie on the container's own.
      options: --user root --privileged --init --volume /dev:/dev --volume /tmp
    steps:
      - name: Install what the checkout needs
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates git
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The upgrade tests build the earlier releases from their commits.
          fetch-depth: 0
      - run: sh .ci/run
      - name: Build the release
        if: github.ref_type == 'tag'
        env:
          # Optional: where the image is pushed and the chart pulls it from, as HOST/PATH.
          IMAGE: ${{ vars.IMAGE }}
        run: |
          version=$(.venv/bin/nodepw-agent --version)
          if [ "v${version##* }" != "$GITHUB_REF_NAME" ]; then
            echo "The tag is $GITHUB_REF_NAME but the program is $version. Change one of them." >&2
            exit 1
          fi
          make dist
      - uses: actions/upload-artifact@v7
        if: github.ref_type == 'tag'
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  # A job of its own, so that no test or dependency runs with the signing key or the right to write.
  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          sparse-checkout: scripts
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: sigstore/cosign-installer@v4.1.2
        with:
          cosign-release: v3.0.4
      - name: Log in to the image registry
        if: vars.IMAGE != ''
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        # skopeo, which the runner has, reads the same login.
        run: |
          printf %s "$REGISTRY_PASSWORD" |
            cosign login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin
      - name: Sign the checksums and the image
        env:
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
        run: sh scripts/sign-release dist "$IMAGE"
      - name: Attach the files to the tag's release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          if gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" ./*
          else
            gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
          fi
