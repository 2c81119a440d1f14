"""The REST calls, with their awkward behaviour intact."""

import contextlib
import itertools
import re
import threading
import time
from collections import ChainMap
from typing import Any, NamedTuple

import cv2
import shapely

LEGACY, COMMUNITY, CURRENT = GENERATIONS = ("legacy", "community", "current")
ROUTES = []


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Request(NamedTuple):
    user: dict
    query: dict
    body: Any = None


def route(method, pattern):
    def register(function):
        ROUTES.append(
            (method, re.compile(pattern.replace(".", r"\.").replace("#", r"(\d+)").replace("*", "([^/]+)")), function)
        )
        return function

    return register


def found(table, number):
    if number not in table:
        raise Refusal(404, f"Object {number} was not found")
    return table[number]


def page(items, query):
    items, size, offset = list(items), int(query.get("max", 0)), int(query.get("offset", 0))
    return {
        "collection": items[offset : offset + size] if size else items[offset:],
        "size": len(items),
        "offset": offset,
        "perPage": size,
    }


class Cytomine:
    """One project. Tests act as its people through the methods without a route."""

    def __init__(self, generation):
        self.generation, self.latency, self.delay, self.largest_window = generation, 0, 0, 10_000
        self.fault, self.redirect = (lambda method, path: None), (lambda path: None)
        self.log, self.in_flight, self.most_in_flight = [], 0, 0
        self._lock, self._ids = threading.RLock(), itertools.count(100)
        self.users, self.images, self.pixels, self.terms, self.annotations, self.reviews = {}, {}, {}, {}, {}, {}
        self.properties, self.files, self.contents, self.jobs, self.job_data = {}, {}, {}, {}, {}
        self.project = self._new(
            "project.Project", name="Study", ontology=7, isReadOnly=False, isRestricted=False, hideUsersLayers=False
        )
        self.managers, self.job_history, self.descriptions, self.tags = set(), [], {}, {}
        self.bot, self.ann, self.ben, self.cat = (self.add_user(name) for name in ("bot", "ann", "ben", "cat"))
        for number in range(25):
            self.term(f"Other {number}")

    def _new(self, kind, table=None, **fields):
        item = {
            "id": next(self._ids),
            "class": f"be.cytomine.{'' if self.generation == LEGACY else 'domain.'}{kind}",
            **fields,
        }
        return item if table is None else table.setdefault(item["id"], item)

    def add_user(self, name, **fields):
        keys = {"publicKey": f"public-key-of-{name}", "privateKey": f"private-key-of-{name}"}
        return self._new(
            "security.User", self.users, **{"username": name, "algo": False, "guestByNow": False} | keys | fields
        )

    def add_image(self, name, pixels, mpp, old_fields=False):
        sizes = (
            {"resolution": mpp, "depth": 5}
            if old_fields
            else {"physicalSizeX": mpp, "physicalSizeY": mpp, "depth": 1, "zoom": 5, "channels": 3}
        )
        if self.generation == CURRENT:
            sizes |= {"channels": 1, "extrinsicChannels": 3}
        image = self._new(
            "image.ImageInstance",
            self.images,
            instanceFilename=name,
            baseImage=next(self._ids),
            project=self.project["id"],
            **sizes,
        )
        image["height"], image["width"] = pixels.shape[:2]
        self.pixels[image["id"]] = pixels
        return image

    def term(self, name):
        own = [term for term in self.terms.values() if term["name"] == name]
        return (own[0] if own else self._new("ontology.Term", self.terms, name=name, color="#000000"))["id"]

    def flip(self, image, shape):
        return shapely.transform(shape, lambda points: points * (1, -1) + (0, image["height"]))

    def draw(self, image, shape, *terms, user=None):
        """`shape` has y down."""
        item = {
            "image": image["id"],
            "location": self.flip(image, shape).wkt,
            "term": [self.term(name) for name in terms],
        }
        return self._annotate(user or self.ann, item)

    def shape(self, annotation):
        return self.flip(self.images[annotation["image"]], shapely.from_wkt(annotation["location"]))

    def review(self, annotation, *terms, shape=None):
        location = self.flip(self.images[annotation["image"]], shape).wkt if shape else annotation["location"]
        copy = {
            "image": annotation["image"],
            "user": annotation["user"],
            "location": location,
            "parentIdent": annotation["id"],
        }
        given = [(self.term(name), self.ann["id"]) for name in terms]
        return self._new("ontology.ReviewedAnnotation", self.reviews, **copy, reviewUser=self.ann["id"], given=given)

    def properties_of(self, owner):
        own = [(item["key"], item["value"]) for item in self.properties.values() if item["domainIdent"] == owner["id"]]
        assert len(own) == len(dict(own)), "a key is there twice"
        return dict(own)

    @property
    def writes(self):
        return [(method, path) for method, path, _ in self.log if method != "GET"]

    @contextlib.contextmanager
    def counting(self, method, path, headers):
        with self._lock:
            self.log.append((method, path, dict(headers)))
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield
        finally:
            with self._lock:
                self.in_flight -= 1

    def handle(self, method, path, request):
        for own_method, pattern, function in ROUTES:
            if own_method == method and (match := pattern.fullmatch(path)):
                may_write = request.user["id"] in self.managers or not (
                    self.project["isReadOnly"] or request.user["guestByNow"]
                )
                if method != "GET" and not may_write and not path.startswith("job"):
                    raise Refusal(403, "The project for this data is in readonly mode!")
                with self._lock:
                    return function(self, request, *(int(part) if part.isdigit() else part for part in match.groups()))
        raise Refusal(404, f"No route for {method} {path}")

    def _many(self, request, name, create):
        """An array's reply, which on Spring is HTTP 200 whatever became of it."""
        if not isinstance(request.body, list):
            return {name: create(request.body), "message": "added"}
        ids, errors = [], []
        for item in request.body:
            try:
                ids.append(str(create(item)["id"]))
            except Refusal as refusal:
                errors.append({"data": item, "message": refusal.message})
        status, data = 200, {"message": f"{name}s {','.join(ids)} added"}
        if errors:
            status, message = (
                (206, f"Only part of the entries ({name}s {','.join(ids)}") if ids else (400, "No entry saved")
            )
            data = {"success": False, "message": message, "errors": errors}
        return (status, data) if self.generation == LEGACY else {"status": status, "data": data}

    @route("GET", "user/current.json")
    def _current(self, request):
        left_out = ("class", "guestByNow") * (self.generation == CURRENT)
        return {key: value for key, value in request.user.items() if key not in left_out}

    @route("GET", "user/#.json")
    def _user(self, request, number):
        return found(self.users, number)

    @route("GET", "project.json")
    def _projects(self, request):
        return page([self.project], request.query)

    @route("GET", "project/#.json")
    def _project(self, request, number):
        return found({self.project["id"]: self.project}, number)

    @route("GET", "project/#/(user|admin|imageinstance).json")
    def _members(self, request, number, kind):
        self._project(request, number)
        people = [{"id": user["id"], "username": user["username"]} for user in self.users.values() if not user["algo"]]
        lists = {
            "user": people,
            "admin": [user for user in people if user["id"] in self.managers],
            "imageinstance": self.images.values(),
        }
        return page(lists[kind], request.query)

    @route("GET", "imageinstance/#.json")
    def _image(self, request, number):
        return found(self.images, number)

    @route("GET", "(?:ontology|project)/#/term.json")
    def _terms(self, request, _):
        if self.generation != CURRENT:
            return page(self.terms.values(), request.query)
        size = min(int(request.query.get("size", 20)), 20)
        return page(self.terms.values(), {"max": size, "offset": size * int(request.query.get("page", 0))})

    @route("POST", "term.json")
    def _add_term(self, request):
        if request.body["ontology"] != self.project["ontology"] or not re.fullmatch(
            "#[0-9a-fA-F]{6}", request.body["color"]
        ):
            raise Refusal(400, "Bad ontology or colour")
        term = self._new("ontology.Term", self.terms, name=request.body["name"], color=request.body["color"])
        return {"data" if self.generation == CURRENT else "term": term}

    def _is_listed(self, item, request):
        query, author = request.query, self.users[item["user"]]
        if item.get("created", 0) <= int(query.get("afterThan", -1)):
            return False
        if self.project["hideUsersLayers"] and request.user["id"] not in (*self.managers, item["user"]):
            return False
        if "users" in query:
            return str(item["user"]) in query["users"].split(",")
        if "user" in query:
            return item["user"] == found(self.users, int(query["user"]))["id"]
        return not author["algo"] or query.get("includeAlgo", "").lower() == "true"

    @route("GET", "annotation.json")
    def _search(self, request):
        query = request.query
        if not {"image", "project"} & query.keys():
            raise Refusal(400, "Give a project, image or slice")
        shown = {key for key, value in query.items() if key.startswith("show") and value.lower() == "true"} or {
            "showMeta",
            "showTerm",
        }
        results = []
        for item in reversed((self.reviews if query.get("reviewed") == "true" else self.annotations).values()):
            if item["image"] == int(query.get("image", item["image"])) and self._is_listed(item, request):
                result = {"id": item["id"], "class": item["class"]}
                if "showMeta" in shown:
                    result |= {
                        key: item[key]
                        for key in ("image", "user", "created", "updated", "nbComments", "parentIdent", "reviewUser")
                        if key in item
                    }
                if "showWKT" in shown:
                    result["location"] = item["location"]
                if "showTerm" in shown:
                    result["term"] = terms = sorted({term for term, _ in item["given"]})
                    result["userByTerm"] = [
                        {"term": term, "user": [user for own, user in item["given"] if own == term]} for term in terms
                    ]
                results.append(result)
        return page(results, query)

    def _annotate(self, user, item):
        image, shape = found(self.images, item.get("image")), shapely.from_wkt(item["location"], on_invalid="ignore")
        if shape is None or not shape.is_valid:
            raise Refusal(400, "Annotation location is not valid")
        frame = shapely.box(0, 0, image["width"], image["height"])
        shape = shape if frame.contains_properly(shape) else shape.intersection(frame)
        left, bottom, right, top = shape.bounds
        if (
            shape.is_empty
            or shape.geom_type == "GeometryCollection"
            or (shape.area and min(right - left, top - bottom) < 1)
        ):
            raise Refusal(400, "Annotation is too small or empty")
        if shapely.get_num_coordinates(shape) > 200:
            shape = shape.simplify(0.25)
        given = [(found(self.terms, term)["id"], user["id"]) for term in item.get("term") or []]
        kind = "ontology.AlgoAnnotation" if user["algo"] else "ontology.UserAnnotation"
        meta = {"image": image["id"], "user": user["id"], "created": int(time.time() * 1000), "nbComments": 0}
        return self._new(kind, self.annotations, location=shape.wkt, given=given, **meta)

    @route("POST", "annotation.json")
    def _add_annotations(self, request):
        return self._many(
            request,
            "algoannotation" if request.user["algo"] else "userannotation",
            lambda item: self._annotate(request.user, item),
        )

    @route("DELETE", "annotation/#.json")
    def _delete_annotation(self, request, number):
        found(self.annotations, number)
        return {"annotation": {"id": self.annotations.pop(number)["id"]}}

    @route("POST", "annotation/#/term/#.json")
    def _add_vote(self, request, *_):
        """The ids in the path are ignored."""
        annotation = found(self.annotations, request.body.get("userannotation"))
        if self.users[annotation["user"]]["algo"]:
            raise Refusal(400, "A term needs a user's annotation")
        if (vote := (found(self.terms, request.body["term"])["id"], request.user["id"])) in annotation["given"]:
            raise Refusal(400, "This user has already given that term")
        annotation["given"].append(vote)
        return {"annotationterm": request.body}

    @route("DELETE", "annotation/#/term/#.json")
    def _delete_vote(self, request, number, term):
        if (vote := (term, request.user["id"])) not in (given := found(self.annotations, number)["given"]):
            raise Refusal(404, "This user has not given that term")
        given.remove(vote)
        return {"annotationterm": {"userannotation": number, "term": term}}

    def _owner(self, kind, number):
        if (owner := found(ChainMap(self.images, self.annotations, self.reviews), number))["class"] != kind:
            raise Refusal(404, f"{kind} with id {number} was not found")
        return {"domainClassName": owner["class"], "domainIdent": number}

    @route("GET", "domain/*/#/(property|attachedfile).json")
    def _metadata(self, request, kind, number, what):
        self._owner(kind, number)
        return page(
            [
                item
                for item in (self.properties if what == "property" else self.files).values()
                if item["domainIdent"] == number
            ],
            request.query,
        )

    @route("GET", "domain/*/#/description.json")
    def _description(self, request, kind, number):
        self._owner(kind, number)
        return {"data": found(self.descriptions, number)}

    @route("GET", "domain/*/#/tag_domain_association.json")
    def _tags(self, request, kind, number):
        self._owner(kind, number)
        return page([{"tagName": name} for name in self.tags.get(number, [])], request.query)

    def _checked(self, item):
        if not (isinstance(item["value"], str) and item["value"].strip() and len(item["key"]) <= 255):
            raise Refusal(400, "A property needs a key and a value")
        return {"key": item["key"], "value": item["value"]}

    @route("POST", "domain/*/#/property.json")
    def _add_properties(self, request, kind, number):
        owner = self._owner(kind, number)
        return self._many(
            request,
            "property",
            lambda item: self._new("meta.Property", self.properties, **owner, **self._checked(item)),
        )

    @route("PUT", "domain/*/#/property/#.json")
    def _change_property(self, request, kind, number, own):
        found(self.properties, own).update(
            self._owner(request.body["domainClassName"], number), **self._checked(request.body)
        )
        return {"property": self.properties[own]}

    @route("DELETE", "(?:domain/[^/]+/[0-9]+/)?(property|attachedfile)/#.json")
    def _delete_metadata(self, request, what, number):
        found(table := self.properties if what == "property" else self.files, number)
        return {what: table.pop(number)}

    @route("POST", "attachedfile.json")
    def _attach(self, request):
        owner = self._owner(request.query["domainClassName"], int(request.query["domainIdent"]))
        file = self._new("meta.AttachedFile", self.files, **owner, filename=request.query["filename"])
        self.contents[file["id"]] = request.body["files[]"]
        return file

    @route("GET", "attachedfile/#/download")
    def _download(self, request, number):
        return self.contents[found(self.files, number)["id"]]

    def _picture(self, pixels, longest):
        if (scale := longest / max(pixels.shape[:2])) < 1:
            pixels = cv2.resize(
                pixels, [max(round(side * scale), 1) for side in pixels.shape[1::-1]], interpolation=cv2.INTER_AREA
            )
        return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()

    @route("GET", "imageinstance/#/window-#-#-#-#.png")
    def _window(self, request, number, x, y, width, height):
        pixels = found(self.pixels, number)[y : y + height, x : x + width]
        if self.generation != LEGACY and (
            pixels.shape[:2] != (height, width) or max(width, height) > self.largest_window
        ):
            raise Refusal(500, "The image server refused the region")
        return self._picture(pixels, self.largest_window)

    @route("GET", "imageinstance/#/crop.png")
    def _crop(self, request, number):
        left, top, right, bottom = map(
            int, self.flip(found(self.images, number), shapely.from_wkt(request.query["location"])).bounds
        )
        return self._picture(
            self.pixels[number][top:bottom, left:right], int(request.query.get("maxSize", self.largest_window))
        )

    def launch(self, user):
        """A job and its own user, as the router makes them."""
        job = self._new("processing.Job", self.jobs, project=self.project["id"], software=5, status=1, progress=0)
        job["userJob"] = self.add_user(f"job{job['id']}", algo=True, job=job["id"], user=user["id"])["id"]
        return job

    @route("POST", "job.json")
    def _add_job(self, request):
        if self.generation != LEGACY:
            raise Refusal(404, "No route")
        return {"job": self.launch(request.user)}

    @route("GET", "job/#.json")
    def _job(self, request, number):
        return found(self.jobs, number)

    @route("PUT", "job/#.json")
    def _change_job(self, request, number):
        if not {"project", "software"} <= request.body.keys() or len(request.body.get("statusComment") or "") > 255:
            raise Refusal(400, "A job needs its project and software, and a short comment")
        found(self.jobs, number).update({"status": 0, "progress": 0} | request.body)
        self.job_history.append((self.jobs[number]["status"], self.jobs[number]["progress"]))
        return {"job": self.jobs[number]}

    @route("GET", "job/#/jobdata.json")
    def _list_job_data(self, request, number):
        return page([item for item in self.job_data.values() if item["job"] == number], request.query)

    @route("POST", "jobdata.json")
    def _add_job_data(self, request):
        return {
            "jobdata": self._new(
                "processing.JobData", self.job_data, **{key: request.body[key] for key in ("job", "key", "filename")}
            )
        }

    @route("POST", "jobdata/#/upload")
    def _upload(self, request, number):
        self.contents[found(self.job_data, number)["id"]] = request.body["files[]"]
        return b""
