"""Logging in, failing early, keeping secrets, and what the official client makes of our work."""

import gzip
import json
import os
import ssl
import subprocess
import sys

import pytest
import trustme

import histolink
from cytomine_support import every_generation, nuclei, official_client_install
from fake_cytomine import COMMUNITY, CURRENT, GENERATIONS, LEGACY, Cytomine, serve
from fake_cytomine.api import Refusal
from histolink.cli import main
from histolink.platforms.cytomine.transport import signature
from support import snapshot

READ_BACK = """
import json, sys
from cytomine import Cytomine
from cytomine.models import AnnotationCollection, AttachedFileCollection, ImageInstance, PropertyCollection

with Cytomine(*sys.argv[1:4], verbose=50):
    image = ImageInstance().fetch(int(sys.argv[4]))
    annotations = AnnotationCollection(image=image.id, showWKT=True, showMeta=True, showTerm=True).fetch()
    print(json.dumps({
        "annotations": {item.id: [item.location, item.term] for item in annotations},
        "properties": {item.key: item.value for item in PropertyCollection(image).fetch()},
        "files": [item.filename for item in AttachedFileCollection(image).fetch()],
    }))
"""


def test_both_signatures_match_the_known_vectors():
    fields = ("GET", "", "", "Mon, 05 Jan 2026 10:00:00 +0000")
    assert signature("secret", *fields, "/api/user/current.json") == "RW6wxljLvav1OgE1tpxEbM4N24A="
    assert signature("secret", *fields) == "pG3MSLjqZDtR2J9nHjiTSPcyrvQ="


@pytest.mark.parametrize(
    ("generation", "name"), list(zip(GENERATIONS, ("legacy 3.x", "CE 2023-2025", "current"), strict=True))
)
def test_check_names_the_generation_and_only_reads(name, site, cytomine):
    lines = cytomine("check").out.splitlines()
    assert any(line.endswith(f" {name}") for line in lines)
    assert (len(lines), site.writes) == (11, [])
    site.project["isReadOnly"] = True
    assert "read-only" in cytomine("check", status=1).out


def test_a_token_is_asked_for_before_each_request(site, tmp_path):
    asked = []
    run = histolink.cytomine_sync(site.project["id"], token=lambda: asked.append(1) or "token-of-bot")
    assert (run.failures, len(asked)) == ([], len(site.log))
    assert run.output.is_relative_to(tmp_path / "data") or sys.platform != "linux"


@every_generation
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda site: site.bot.update(privateKey="changed"), "does not accept the keys"),
        (lambda site: site.project.update(isReadOnly=True), "read-only"),
        (lambda site: site.project.update(isRestricted=True), "restricted"),
        (lambda site: site.project.update(ontology=None), "no ontology"),
        (lambda site: site.image.update(physicalSizeX=None, physicalSizeY=None), "--mpp"),
    ],
)
def test_what_cannot_work_fails_before_any_pixel_is_read(spoil, cause, site, cytomine):
    spoil(site)
    assert cause in cytomine("sync", status=2).err
    assert (site.writes, [path for _, path, _ in site.log if ".png" in path]) == ([], [])


@pytest.mark.parametrize("generation", [LEGACY, COMMUNITY])
def test_a_guest_is_refused_at_once_where_the_server_says_who_is_one(site, cytomine):
    site.bot.update(guestByNow=True)
    assert ("guest" in cytomine("sync", status=2).err, site.writes) == (True, [])


def test_three_separate_planes_are_not_taken_for_colour(site, cytomine):
    site.image["channels"] = 3
    assert "3 channels" in cytomine("sync", status=None).err


def test_a_manager_may_write_to_a_read_only_project(site, cytomine):
    site.project["isReadOnly"] = True
    site.managers.add(site.bot["id"])
    assert int(cytomine("sync").row()["cells"]) == len(nuclei(site))


def test_an_image_without_a_pixel_size_is_reported_first_and_fails_alone(site, cytomine, scan):
    site.draw(site.add_image("uncalibrated_ER.svs", scan, None), site.shape(site.roi))
    site.add_image("unused.svs", scan, None)
    result = cytomine("sync", status=1)
    assert result.out.startswith("uncalibrated_ER.svs: failed")
    assert (result.err.count("failed"), int(result.row()["cells"])) == (1, len(nuclei(site)))


@pytest.mark.parametrize("login", [(), ("--token", "token-of-bot")])
def test_secrets_appear_nowhere_even_when_the_server_repeats_them(login, site, cytomine, tmp_path, monkeypatch):
    secrets = [login[1]] if login else [site.bot["privateKey"], site.bot["publicKey"]]

    def echo(*_):
        raise Refusal(403, f"Denied for {' and '.join(secrets)}")

    results = [cytomine("sync", *login), cytomine("check", *login), cytomine("pull", *login)]
    monkeypatch.setattr(site, "_picture", echo)
    results.append(cytomine("sync", *login, status=1))
    assert "Denied for [secret]" in results[-1].err
    texts = [
        *snapshot(tmp_path).values(),
        *(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data for data in site.contents.values()),
    ]
    texts += [text.encode() for result in results for text in (result.out, result.err)] + [
        path.encode() for _, path, _ in site.log
    ]
    assert not [secret for secret in secrets for text in texts if secret.encode() in text]


@pytest.mark.parametrize(
    "arguments", [("--privatekey", "hunter2"), ("--token", "hunter2\nx"), ("--host", "https://me:hunter2@127.0.0.1")]
)
def test_a_misplaced_secret_is_not_printed(arguments, site, capsys):
    with pytest.raises(SystemExit) as stop:
        raise SystemExit(main(["cytomine", "check", *arguments]))
    assert (stop.value.code, "hunter2" in capsys.readouterr().err) == (2, False)


@pytest.mark.parametrize("part", ["window", "annotation.json"])
def test_a_redirect_takes_no_credentials_to_another_server(part, site, cytomine):
    with serve(Cytomine(CURRENT)) as other:
        site.redirect = lambda path: other.host + path if part in path else None
        assert cytomine("sync", status=None).status != 0
        assert bool(other.log) == (part == "window")
        assert not [headers for _, _, headers in other.log if "Authorization" in headers]


def test_a_bare_host_is_https_with_its_certificate_verified(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serve(Cytomine(CURRENT), tls) as site:
        login = {"host": site.host.removeprefix("https://"), "token": "token-of-bot"}
        with pytest.raises(histolink.InputError, match="certificate"):
            histolink.cytomine_check(**login)
        assert site.log == []
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        assert histolink.cytomine_check(**login)[0].is_fine


@pytest.fixture
def official_client(release, installed_apart):
    """Its releases exclude each other."""
    return installed_apart(*official_client_install(release))


@pytest.mark.parametrize(("generation", "release"), list(zip(GENERATIONS, ("3.0.0", "3.1.0", "4.3.0"), strict=True)))
def test_the_official_client_reads_back_what_we_pushed(site, cytomine, official_client):
    row = cytomine("sync").row()
    arguments = [site.host, site.ann["publicKey"], site.ann["privateKey"], str(site.image["id"])]
    seen = json.loads(subprocess.check_output([sys.executable, "-c", READ_BACK, *arguments], env=official_client))
    del seen["annotations"][str(site.roi["id"])]
    assert seen["annotations"] == {str(item["id"]): [item["location"], [item["given"][0][0]]] for item in nuclei(site)}
    assert (len(seen["annotations"]), seen["properties"]["histolink.allred"], len(seen["files"])) == (
        int(row["cells"]),
        row["allred"],
        3,
    )


@pytest.mark.parametrize(("generation", "release"), [(GENERATIONS[1], "3.1.0")])
def test_the_official_clients_connection_serves_as_a_login(site, official_client):
    script = (
        "import os, sys, histolink; sys.path.append(os.environ['CLIENT']); from cytomine import Cytomine\n"
        "print(histolink.cytomine_check(connection=Cytomine(*sys.argv[1:], verbose=50))[0].detail)"
    )
    command = [sys.executable, "-c", script, site.host, site.ann["publicKey"], site.ann["privateKey"]]
    assert subprocess.check_output(
        command, env=os.environ | {"CLIENT": official_client["PYTHONPATH"]}, text=True
    ).startswith("ann, ")
