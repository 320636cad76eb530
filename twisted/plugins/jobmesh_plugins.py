from twisted.application.service import ServiceMaker

agent = ServiceMaker("jobmesh agent", "jobmesh.agent.tap", "Run jobmesh tasks on this machine.", "agent")
controller = ServiceMaker(
    "jobmesh controller", "jobmesh.controller.tap", "Keep a standing jobmesh queue.", "controller"
)
